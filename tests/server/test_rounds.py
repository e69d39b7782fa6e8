"""The ServerApp with real nodes, some of which the test makes fail."""

import os
import threading
import time

import numpy as np
import pytest

from dopafed_common.errors import RunError
from dopafed_common.privacy.integers import GRID
from dopafed_common.reports.folder import MODEL, read_result
from dopafed_server.planning.own_images import Inputs
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.journal import Journal
from dopafed_server.run_folder import Job
from local_site import cut_short, faulty, story


def run(site, study, timeout=120.0, patience=120.0):
    nothing = np.zeros((0, 1), dtype=np.float32)
    return site.run(Job(study, site.folder / "run", Inputs(nothing, nothing), [], "none", Limits(timeout, patience)))


def prepare(site, cells, names, faults, **changes):
    """`faults` maps a hospital to a function of the stage, the round and its honest reply."""
    site.enrol(names, cells)
    study = site.study(**{"training__rounds": 6, "training__sampling_rate": 1.0} | changes)
    site.approve(study)

    for name in names:
        site.connect(name, faulty(faults.get(name)))
    return study


def test_a_hospital_that_fails_is_left_out_and_the_others_go_on(site, few_cells, monkeypatch):
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 600)
    study = prepare(site, few_cells, "abcd", {"b": cut_short(("training", 3))})
    result = run(site, study)
    assert story(result)[1:] == [("t", 1, 2, "abcd", False), ("t", 3, 3, "abcd", True), ("t", 4, 6, "acd", False)]
    assert (result.rounds.done, result.rounds.lost) == (8, 1)
    assert site.nodes["a"].ledger().accounts()[study.digest].releases == 9
    assert read_result(site.nodes["b"].run_folder(study)) == result


def test_below_the_quorum_the_run_waits_for_the_hospital_to_return(site, few_cells):
    result = run(site, prepare(site, few_cells, "abc", {"b": cut_short(("statistics", 1))}))
    assert story(result) == [("s", 1, 1, "abc", True), ("s", 2, 3, "abc", False), ("t", 1, 6, "abc", False)]


def test_a_hospital_that_was_barred_and_is_well_again_is_asked_again(site, few_cells, monkeypatch):
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BACKOFF", 0.01)
    monkeypatch.setattr("dopafed_server.rounds.delays._FIRST_BAR", 0.2)
    result = run(site, prepare(site, few_cells, "abc", {"b": cut_short(("training", 1), ("training", 2))}))
    assert story(result)[-1] == ("t", 3, 6, "abc", False)


@pytest.mark.parametrize(("stage", "bounds"), [("statistics", 3e6), ("training", 3e6), ("training", 300)])
def test_a_total_that_the_count_and_the_noise_cannot_explain_is_lost(site, few_cells, stage, bounds, caplog):
    def inflate(reached, number, reply):
        extra = np.uint64(bounds * GRID * ((reached, number) == (stage, 2)))
        return (np.frombuffer(reply, "<u8") + extra).tobytes()

    result = run(site, prepare(site, few_cells, "abc", {"b": inflate}))
    assert [(span.stage, span.first, span.last) for span in result.history if span.lost] == [(stage, 2, 2)]
    assert "larger than the patients and the noise can explain" in caplog.text


def test_a_silent_hospital_costs_one_round_long_before_the_timeout(site, few_cells, caplog):
    wake = threading.Event()

    def hang(stage, number, reply):
        if (stage, number) == ("training", 2):
            wake.wait()
        return reply

    study = prepare(site, few_cells, "abcd", {"d": hang})
    try:
        result = run(site, study, timeout=10**6, patience=3)
    finally:
        wake.set()
    assert story(result)[2:] == [("t", 2, 2, "abcd", True), ("t", 3, 6, "abc", False)]
    assert "The model did not reach d" in caplog.text


def test_a_late_hospital_is_waited_for_if_the_others_cannot_go_on_without_it(site, few_cells):
    def dawdle(stage, number, reply):
        time.sleep(1.5 * ((stage, number) == ("training", 2)))
        return reply

    result = run(site, prepare(site, few_cells, "abc", {"c": dawdle}), patience=0.01)
    assert story(result) == [("s", 1, 3, "abc", False), ("t", 1, 6, "abc", False)]


def test_three_sums_of_rubbish_pause_the_run_and_it_resumes_after_them(site, few_cells):
    def rubbish(stage, number, reply):
        return os.urandom(len(reply)) if stage == "training" and number <= 3 else reply

    study = prepare(site, few_cells, "abc", {"a": rubbish})
    with pytest.raises(RunError, match="paused"):
        run(site, study)
    assert site.nodes["b"].ledger().accounts()[study.digest].releases == 6
    assert story(run(site, study))[-2:] == [("t", 3, 3, "abc", True), ("t", 4, 6, "abc", False)]


def test_training_goes_on_without_any_statistics(site, few_cells):
    def rubbish(stage, number, reply):
        return os.urandom(len(reply)) if stage == "statistics" else reply

    study = prepare(site, few_cells, "abc", {"a": rubbish})
    with pytest.raises(RunError, match="paused"):
        run(site, study)
    assert run(site, study).rounds.done == 6


def test_there_is_no_model_without_a_complete_round_of_training(site, few_cells):
    study = prepare(site, few_cells, "abc", {"a": cut_short(("training", 1))}, training__rounds=1)
    with pytest.raises(RunError, match="no model"):
        run(site, study)


def test_a_round_is_on_the_servers_disk_before_a_hospital_sees_it(site, few_cells):
    seen = []

    def look(stage, number, reply):
        last = Journal(site.folder / "run", study).history[-1]
        seen.append((last.stage, last.last, last.lost) == (stage, number, True))
        return reply

    study = prepare(site, few_cells, "abc", {"a": look})
    run(site, study)
    assert seen == [True] * 9


def test_a_new_study_waits_for_every_hospital(site, few_cells):
    site.enrol("abcd", few_cells)
    study = site.study(training__rounds=2, training__sampling_rate=1.0)
    site.approve(study)
    for name in "abc":
        site.connect(name)
    latecomer = threading.Thread(target=lambda: (time.sleep(3), site.connect("d")))
    latecomer.start()
    assert {"".join(span.hospitals) for span in run(site, study).history} == {"abcd"}
    latecomer.join()


def test_an_update_of_eleven_million_parameters_passes(site, few_cells):
    settings = {"privacy__min_hospitals": 2, "training__rounds": 1, "training__sampling_rate": 0.1}
    study = prepare(site, few_cells, "ab", {}, model__width=784, **settings)
    assert study.terms.stages[1].dimension > 11_000_000
    assert run(site, study, timeout=280).rounds.lost == 0
    model = (site.folder / "run" / MODEL).read_bytes()
    assert len(model) > 44_000_000
    assert (site.nodes["b"].run_folder(study) / MODEL).read_bytes() == model
