"""Reports and the ledger's page lose no text on A4 or at 390 pixels."""

from dataclasses import replace

import numpy as np
import pytest

from dopafed_common.reports.folder import report_of
from dopafed_common.reports.report import report
from dopafed_common.reports.result import Outcome, Span, result_of
from dopafed_common.study.terms import Study, Terms
from dopafed_common.tasks.table import SINGLE_LABEL
from hand_made import make_study
from lone_node import LoneNode, write_patients
from page_layout import lost_text
from released_homes import RELEASES

LONG_NAME = "university_hospital_of_the_northern_provinces"
RUNS = [
    "5f25108/adapted",
    "5f25108/simulated",
    *(f"5f25108/hub/server/runs/{name}" for name in ("subgroups", "survey", "regression", "segmentation")),
    "57220de/hub/server/runs/findings",
]
CLASSES = [
    *("normal", "cardiomegaly", "pneumoperitoneum", "pleural effusion", "atelectasis"),
    *("lymphangioleiomyomatosis", "consolidation", "pneumothorax", "hernia"),
]


def test_text_that_is_cut_off_is_found(page):
    wide = '<div style="overflow-x: auto"><p style="margin-left: 700px">hidden</p></div>'
    page.set_content(f'<p>shown</p>{wide}<p style="margin-left: 400px">beyond</p>')
    assert lost_text(page) == {"print": ["hidden"], "screen": ["hidden", "beyond"]}


def test_a_report_with_many_classes_and_long_names(page):
    terms = dict(make_study(4)[0].terms)
    terms["hospitals"] = {f"{LONG_NAME}_{name}": key for name, key in terms["hospitals"].items()}
    study = Study.read(Terms.checked(terms, "The study").encoded())
    # The page takes its names from the study, whose stages were sized for three classes.
    study = replace(study, terms=study.terms.model_copy(update={"classes": CLASSES}))
    history = [
        Span(stage=stage.name, first=1, last=10, hospitals=list(terms["hospitals"]), lost=False)
        for stage in study.terms.stages
    ]
    probabilities = np.random.default_rng(0).dirichlet(np.ones(len(CLASSES)), 20 * len(CLASSES))
    test = SINGLE_LABEL.metrics.score(probabilities, [*range(len(CLASSES))] * 20, CLASSES, f"/data/{LONG_NAME}/test")
    page.set_content(report(study, result_of(study, Outcome(history=history, test=test)), None))
    assert lost_text(page) == {}


@pytest.mark.parametrize("run", RUNS)
def test_the_report_of_a_released_run(page, run):
    page.set_content(report_of(RELEASES / run))
    assert lost_text(page) == {}


def test_the_ledgers_page(page, tmp_path):
    node = LoneNode(tmp_path / "home")
    node.add(data := write_patients(tmp_path / LONG_NAME, "Mrn-417", "Mrn-526"))
    note = "--note", f"See https://intranet.example.org/{LONG_NAME}/minutes"
    node.approve(data, *note, name=LONG_NAME, about__contact=f"office@{LONG_NAME}.example.org")
    node.close()
    page.set_content(node.command("ledger", "--html").out)
    assert node.digest in page.inner_text("main")
    assert lost_text(page) == {}
