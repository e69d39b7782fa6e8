"""Files that an earlier release wrote."""

from pathlib import Path

import pytest

from dopafed_common.results.folder import read_result
from dopafed_common.results.result import Outcome, Result, result_of
from dopafed_common.results.summary import summary
from dopafed_common.study.frozen import Study, Terms
from dopafed_common.study.plan import Plan

RUN = Path(__file__).parent / "released" / "format-1"


@pytest.mark.parametrize(("name", "kind"), [("study.json", Terms), ("plan.json", Plan), ("result.json", Result)])
def test_a_file_opens_whole_and_is_written_back_the_same(name, kind):
    content = (RUN / name).read_bytes()
    assert kind.checked(content, name).encoded() == content


def test_a_study_keeps_its_digest_and_its_guarantee():
    stored = read_result(RUN)
    again = result_of(Study.read((RUN / "study.json").read_bytes()), Outcome(history=stored.history, test=stored.test))
    assert again == stored.model_copy(update={"seconds": None})
    assert "Accuracy" in summary(stored)
