"""A hospital that breaks the protocol, and a researcher who ends a study that has stalled."""

import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from flwr.app import Message

from dopafed_common.errors import RunError
from dopafed_common.reports.folder import MODEL, closing_words
from dopafed_common.wire import flower
from dopafed_common.wire.frames import MAX_HEADER, PROTOCOL, SERVICE, SESSION, frames
from dopafed_common.wire.messages import OFFER, pack
from dopafed_server.control import LiveRun
from local_site import faulty, story
from programs import eventually


def prepare(site, cells, names, faults, rounds=6):
    site.enrol(names, cells)
    job = site.job(training__rounds=rounds, training__sampling_rate=1.0)
    site.approve(job.study)
    for name in names:
        site.connect(name, faulty(faults.get(name)))
    return job


def a_reply():
    return flower.to_bytes(Message(pack(), 5, OFFER))


@pytest.mark.parametrize(
    ("sent", "asked", "words"),
    [
        (lambda: [(MAX_HEADER + 1).to_bytes(8)], True, "too long"),
        (lambda: frames(b"\xff" * 9), True, "not a Flower message"),
        (lambda: frames(a_reply()), False, "answers nothing"),
    ],
    ids=["oversized", "malformed", "unasked"],
)
def test_a_connection_that_breaks_the_rules_is_dropped(site, few_cells, sent, asked, words, caplog):
    site.enrol("a", few_cells)
    outgoing = queue.SimpleQueue()
    with site.nodes["a"].credentials().dial() as channel:
        call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(iter(outgoing.get, None), metadata=[PROTOCOL])
        (node,) = eventually(site.grid.connected)
        if asked:
            site.grid.push_messages([Message(pack(), node, OFFER)])
            next(call)
        for frame in sent():
            outgoing.put(frame)
        eventually(lambda: not site.grid.connected())
        outgoing.put(None)
    assert words in caplog.text
    site.connect("a")


def test_one_hospital_cannot_take_all_the_servers_threads(site, few_cells):
    site.enrol("ab", few_cells)
    silence = queue.SimpleQueue()
    channels = [site.nodes["a"].credentials().dial() for _ in range(12)]
    calls = [c.stream_stream(f"/{SERVICE}/Check")(iter(silence.get, None), metadata=[PROTOCOL]) for c in channels]
    eventually(lambda: sum(call.done() for call in calls) >= 4)
    assert [call.code() for call in calls if call.done()] == [grpc.StatusCode.RESOURCE_EXHAUSTED] * 4
    site.connect("b")
    for channel in channels:
        silence.put(None)
        channel.close()


@pytest.mark.parametrize("spoil", [lambda reply: reply + bytes(8), lambda reply: bytes(2**21)], ids=["long", "huge"])
def test_a_bad_reply_costs_one_round_and_the_others_go_on(site, few_cells, spoil, monkeypatch):
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 600)
    result = site.run(prepare(site, few_cells, "abcd", {"d": lambda stage, number, reply: spoil(reply)}))
    assert story(result) == [("s", 1, 1, "abcd", True), ("s", 2, 3, "abc", False), ("t", 1, 6, "abc", False)]


def test_a_hospital_that_keeps_failing_costs_few_rounds_and_finish_keeps_the_model(site, few_cells, monkeypatch):
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 0.01)
    monkeypatch.setattr("dopafed_server.app._PAUSE", 0.1)
    faults = {"c": lambda stage, number, reply: b"" if stage == "training" and number > 2 else reply}
    job, live = prepare(site, few_cells, "abc", faults, rounds=100), LiveRun()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(site.run, job, live)
        try:
            eventually(lambda: running.done() or live.reasons().get("c") == "failed too often")
            assert live.reasons() == {"a": "ready", "b": "ready", "c": "failed too often"}
        finally:
            live.finish.set()
        result = running.result()
    assert result.rounds.model_dump() == {"done": 5, "lost": 4, "unused": 94}
    assert "finished early" in closing_words(job.folder)
    assert (site.nodes["a"].run_folder(job.study) / MODEL).read_bytes() == (job.folder / MODEL).read_bytes()


def test_finishing_before_any_training_says_that_there_is_no_model(site, few_cells):
    finish = threading.Event()
    finish.set()
    with pytest.raises(RunError, match="no model"):
        site.run(prepare(site, few_cells, "abc", {}), LiveRun(finish=finish))


def test_a_new_study_does_not_wait_for_a_hospital_that_was_revoked(site, few_cells):
    job = prepare(site, few_cells, "abcd", {})
    site.server.revoke("d")
    eventually(lambda: "d" not in site.grid.connected().values())
    assert {"".join(span.hospitals) for span in site.run(job).history} == {"abc"}


def test_no_patient_id_or_path_reaches_the_server_even_in_an_error(site, few_cells, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 0.01)
    data, heard, deliver = shutil.copytree(few_cells, tmp_path / "ward-seven"), [], site.grid.deliver
    site.grid.deliver = lambda link, reply: (heard.append(flower.to_bytes(reply)), deliver(link, reply))

    def fail(stage, number, reply):
        return (data / "images" / "synthetic-9999.png").read_bytes() if (stage, number) == ("training", 2) else reply

    site.enrol("abc", data)
    job = site.job(training__rounds=3, training__sampling_rate=1.0, evaluation__share=0.1)
    site.approve(job.study)
    (data / "images" / "synthetic-0001-0.png").unlink()
    for name in "abc":
        site.connect(name, faulty(fail) if name == "a" else None)
    assert site.run(job).rounds.lost == 1
    assert "synthetic-9999" in caplog.text
    assert "synthetic-0001-0" in caplog.text
    assert any(b"local fault" in reply for reply in heard)
    assert not any(word in reply for reply in heard for word in (b"synthetic", b"ward-seven", b".png"))
