"""The display's heartbeat, where standard error is a log and where it is a terminal."""

import pytest

from dopafed_common import display
from dopafed_common.display import showing
from programs import eventually


@pytest.fixture
def log(monkeypatch, capsys):
    """A function that returns all lines so far, with a heartbeat that is fast."""
    monkeypatch.setattr(display, "HEARTBEAT_SECONDS", 0.01)
    chunks = []

    def lines():
        chunks.append(capsys.readouterr().err)
        return "".join(chunks).splitlines()

    return lines


def test_a_step_that_reports_nothing_gets_the_outer_blocks_heartbeat(log):
    with showing("Outer") as outer, showing("Inner") as inner:
        assert inner == outer
        eventually(lambda: len(log()) >= 3)
    assert all(line.startswith("Outer, 0:") and line.endswith(" so far") for line in log())


def test_without_a_task_only_the_jobs_that_advance_are_shown(log):
    """A command that asks a question, and a node that idles, must not be interrupted."""
    with showing() as progress:
        for done in 1, 2:
            progress("Embedding", done, 3)
            eventually(lambda done=done: len(log()) == done)
        progress("Embedding", 3, 3)
    assert [line.partition(",")[0] for line in log()] == ["Embedding: 1/3", "Embedding: 2/3", "Embedding: 3/3"]


def test_a_server_that_waits_long_logs_less_often_until_there_is_news(log):
    waiting = display._Display("Running", with_times=True)
    for _ in range(400):
        waiting._beat()
    assert len(log()) == 101 + 2
    waiting.advance("Rounds", 1, 1)
    waiting._beat()
    assert "Running, " in log()[-1]


def test_a_terminal_gets_a_bar_that_pulses_and_no_lines(log, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with showing("Simulating") as progress:
        progress("Rounds", 1, 2)
        eventually(lambda: "1/2" in "".join(log()))
    assert "Simulating" in "".join(log())
    assert "so far" not in "".join(log())
