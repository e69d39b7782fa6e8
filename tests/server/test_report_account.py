"""What a report says of the rounds, held against the hospitals' real ledgers."""

import json
import re
from collections import Counter

import pytest

from dopafed.simulation.demo import CLASSES, write_cells
from dopafed_client.node.participant import Participant
from dopafed_common.display import silent
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import MODEL, RELEASES, REPORT, RESULT, SUMMARY, read_result, report_of
from dopafed_common.reports.report import files_for_a_paper
from dopafed_common.reports.result import Span
from dopafed_common.study.plan import Plan
from dopafed_common.wire.messages import Refusal, Refused
from dopafed_server.control import LiveRun
from dopafed_server.rounds.delays import Limits
from dopafed_server.run_folder import RunFolder
from dopafed_server.stages.conclusion import Trained, conclude
from finished import random_classifier
from stopped_runs import Run

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.fixture(scope="module")
def few_cells(tmp_path_factory):
    return write_cells(tmp_path_factory.mktemp("few") / "cells", patients=30, images_each=1)


def table(folder, name):
    """Each hospital's cells in a table of the report."""
    rows = re.search(rf'(?s)<table id="{name}".*?</table>', (folder / REPORT).read_text())[0].split("<tr>")[2:]
    return {re.search(r">(\w+)</th>", row)[1]: re.findall(r"<td>([^<]*)</td>", row) for row in rows}


def test_a_study_that_was_finished_early_lists_only_what_left(site, few_cells):
    run, live = Run(site, few_cells, changes={"training.rounds": 400, "evaluation.share": 0.1}), LiveRun()
    run.go(live, after=lambda *place: place == ("training", 5) and live.finish.set())
    assert Counter(stage for stage, _ in run.released("a")) == {"statistics": 3, "training": 5}
    for folder in (run.folder, site.nodes["a"].run_folder(run.study)):
        page = (folder / REPORT).read_text()
        assert re.findall(r"(\d+) sums of", page) == ["3", "5"]
        assert "no round of evaluation was completed" in page
        assert "of the budget, on each" not in page
        assert table(folder, "releases")["a"][:3] == ["3", "5", "0"]
        files = files_for_a_paper(run.study, read_result(folder))
        for text in page, files["methods.txt"], files["model-card.md"]:
            assert "for 5 rounds of DP-SGD (400 were planned)" in text
            assert "evaluation at the hospitals did not take place" in text
            assert not re.search("400 rounds|measured performance|noisy sums, and|of the budget, on each", text)


def test_the_chosen_levels_count_on_the_test_set_of_a_study_without_evaluation(tmp_path, few_cells):
    levels = {"specificity": 0.6, "sensitivity": 0.7, "prevalence": 0.02}
    plan = Plan.checked(
        {
            "classes": list(CLASSES),
            "hospitals": list("abc"),
            "model": {"name": "cnn"},
            "evaluation": {"share": 0, **levels},
            "data": {"test": str(few_cells)},
        },
        "The study",
    )
    keys = {name: f"{number:064}" for number, name in enumerate("abc")}
    job = RunFolder(tmp_path, plan, lambda *_: True).job(lambda: keys, Machine(), silent, Limits.fixed(120))
    trained = Trained({MODEL: random_classifier(job.study.terms.model, CLASSES)}, None, None)
    conclude(job, [Span(stage="training", first=1, last=1, hospitals=list("abc"), lost=False)], trained, {}, None)
    assert job.study.terms.evaluation is None
    found = next(iter(read_result(tmp_path).test.clinical.values()))
    assert (found.at_specificity.aim, found.at_sensitivity.aim, found.prevalence) == (0.6, 0.7, 0.02)


def test_every_copy_agrees_with_the_ledgers_after_faults_of_hospitals_and_of_the_server(site, few_cells, monkeypatch):
    """In the second round of training, d fails before it has released anything, and e after."""
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 600)
    answer = Participant.answer

    def failing(self, header, query):
        name, is_due = self.introduce().hospital, json.loads(header)["stage"] == "training" and '"number":2' in header
        if is_due and name == "d":
            self._ledger.begin_round(run.study.digest, "training", 2)
        reply = None if is_due and name == "d" else answer(self, header, query)
        if is_due and name in "de":
            raise Refused(Refusal.UNREACHABLE)
        return reply

    monkeypatch.setattr(Participant, "answer", failing)
    run = Run(site, few_cells, "abcde")
    run.stop_in("training", 4)
    result = run.go()

    exact = {name: sum(stage == "training" for stage, _ in run.released(name)) for name in "abcde"}
    assert exact == {"a": 6, "b": 6, "c": 6, "d": 3, "e": 4}
    assert [span.answered for span in result.history if span.lost] == [["a", "b", "c"], None]
    assert json.loads((run.folder / RESULT).read_text())["format"] == 3
    at_server = {name: cells[1] for name, cells in table(run.folder, "releases").items()}
    assert at_server == dict.fromkeys("abc", "5 or 6") | dict.fromkeys("de", "3 or 4")
    assert table(run.folder, "attendance")["e"] == [
        "statistics 1 to 3; training 1, 5 to 6. No usable answer reached the server in training 2"
    ]
    assert "e released a sum in 6 or 7 of these rounds." in (run.folder / SUMMARY).read_text()

    for name, count in exact.items():
        folder = site.nodes[name].run_folder(run.study)
        assert {name: cells[1] for name, cells in table(folder, "releases").items()} == at_server | {name: str(count)}
        assert f"{name} released a sum in {3 + count} of these rounds, by its own" in (folder / SUMMARY).read_text()
        assert report_of(folder) == (folder / REPORT).read_text()
    folder = site.nodes["d"].run_folder(run.study)
    assert "It failed, and sent nothing, in training 2" in table(folder, "attendance")["d"][0]
    assert json.loads((folder / RELEASES).read_text())["failed"] == [{"stage": "training", "first": 2, "last": 2}]
