"""Files that an earlier release wrote."""

import json
from pathlib import Path

import pytest

from dopafed_client.consent.entries import ENTRY
from dopafed_client.consent.file_list import FileList
from dopafed_common.results.folder import read_result
from dopafed_common.results.result import Outcome, Result, result_of
from dopafed_common.results.summary import summary
from dopafed_common.study.frozen import Study, Terms
from dopafed_common.study.plan import Plan
from programs import in_process


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def run(request):
    return Path(__file__).parent / "released" / request.param


@pytest.mark.parametrize(("name", "kind"), [("study.json", Terms), ("plan.json", Plan), ("result.json", Result)])
def test_a_file_opens_whole_and_is_written_back_the_same(run, name, kind):
    content = (run / name).read_bytes()
    assert kind.checked(content, name).encoded() == content


def test_a_study_keeps_its_digest_and_its_guarantee(run):
    stored = read_result(run)
    outcome = Outcome(**{key: getattr(stored, key) for key in Outcome.model_fields})
    again = result_of(Study.read((run / "study.json").read_bytes()), outcome)
    assert again == stored.model_copy(update={"seconds": None})
    assert "Accuracy" in summary(stored)


def test_a_run_gets_a_report(run, tmp_path):
    in_process("report", run, "--out", tmp_path / "report.html")
    assert f"{read_result(run).test.accuracy:.1%}" in (tmp_path / "report.html").read_text()


def test_a_file_list_and_a_dataset_open_whole():
    file = {"path": "/data/1.png", "sha256": "a" * 64, "label": 1, "patient": None, "held_out": True}
    stored = FileList.read(json.dumps({"format": 1, "files": [file]}, indent=2).encode(), "The list")
    assert (stored.files[0].target, stored.model_dump()["files"]) == (1, [file])
    assert json.loads(stored.encoded()) == {"format": 2, "files": [file]}
    assert FileList.read(stored.encoded(), "The list").files == stored.files
    entry = (
        '{"kind":"dataset","name":"d","path":"/d","epsilon_cap":8.0,"delta_cap":0.0001,"unit":"image","colluders":1}'
    )
    assert ENTRY.validate_json(entry).model_dump_json() == entry
