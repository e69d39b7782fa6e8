"""Damage to the files of a run: its journal, its study, its test set and its models."""

import shutil

import numpy as np
import pytest

from dopafed import UserError, load_model
from dopafed.simulation.demo import write_cells
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.folder import MODEL, REPORT, STUDENT, STUDY, SUMMARY, VOTES, read_products, read_result
from dopafed_common.reports.result import NoisyVotes, Outcome
from dopafed_common.wire.messages import FINISH, Finish, Refusal
from dopafed_server.rounds.journal import COPIES, Journal, read_copies
from finished import write_finished
from hand_made import make_study
from local_site import ask, story
from programs import free_address, in_process
from stopped_runs import Run


def flipped(content, place, bit=0):
    changed = bytearray(content)
    changed[place] ^= 1 << bit
    return bytes(changed)


def flip(path, place=-3):
    path.write_bytes(flipped(path.read_bytes(), place))


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))


def test_a_flip_anywhere_in_a_journal_is_noticed(tmp_path):
    journal = Journal(tmp_path, study := make_study(3)[0])
    journal.state["total"] = np.ones(4)
    journal.begin(study.terms.stages[0], 1, ["h0"])
    whole = (path := tmp_path / COPIES[0]).read_bytes()
    assert read_copies(tmp_path)[0].notes.history == journal.history
    for place in range(len(whole)):
        for bit in range(8) if place < 100 else [place % 8]:
            path.write_bytes(flipped(whole, place, bit))
            saved, problems = read_copies(tmp_path)
            assert (saved, f"{path} is damaged" in problems[0]) == (None, True), (place, bit, problems)


@pytest.mark.parametrize(("copy", "harm", "words"), [(0, flip, "is damaged"), (1, lambda p: p.unlink(), "is missing")])
def test_a_run_resumes_from_the_good_copy_and_asks_no_round_twice(site, few_cells, caplog, copy, harm, words):
    """The first damages the latest save, and the second the one before."""
    run = Run(site, few_cells)
    run.stop_in("training", 2)
    harm(run.folder / COPIES[copy])
    result = run.go()
    assert f"{COPIES[copy]} {words}" in caplog.text
    assert len(set(run.asked)) == len(run.asked) == 9 - copy
    assert (result.rounds.lost, story(result)[-1]) == (2, ("t", 3 + copy, 6, "abc", False))
    assert "is lost" not in caplog.text


def test_without_a_good_journal_nothing_is_asked_and_an_old_backup_blames_nobody(site, few_cells, caplog):
    run = Run(site, few_cells)
    run.stop_in("statistics", 3)
    backup = {name: (run.folder / name).read_bytes() for name in COPIES}
    run.stop_in("training", 4)
    for harm, words in ((flip, "is damaged"), (lambda path: path.unlink(), "is missing")):
        for name in COPIES:
            harm(run.folder / name)
        with pytest.raises(UserError, match=f"(?s)no good copy.*backup.*another --out.*{words}.*{words}"):
            run.go()
    assert len(run.asked) == 7

    for name, content in backup.items():
        (run.folder / name).write_bytes(content)
    assert story(run.go())[-2:] == [("t", 1, 4, "abc", True), ("t", 5, 6, "abc", False)]
    assert len(run.released("a")) == 9
    assert caplog.text.count("older than the hospitals' ledgers") == 1
    assert "is lost" not in caplog.text


def test_a_study_that_is_not_the_runs_own_is_named_as_damaged(site, few_cells):
    run = Run(site, few_cells)
    run.stop_in("statistics", 1)
    path, nonce = run.folder / STUDY, run.study.terms.nonce
    for content in (run.study.document.replace(nonce.encode(), b"0" * 64), flipped(run.study.document, 0)):
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"study.json is damaged.*proposals/{run.study.digest}"):
            run.job()
    path.unlink()
    with pytest.raises(UserError, match=r"study\.json is missing"):
        run.job()
    shutil.copy(site.nodes["a"].folder / "proposals" / f"{run.study.digest}.json", path)
    assert run.go().rounds.done == 8


def relabel(test):
    text = (test / "labels.csv").read_text()
    (test / "labels.csv").write_text(text.replace("synthetic-clear", "synthetic-infected", 1))


def cut_an_image(test):
    image = next((test / "images").iterdir())
    image.write_bytes(image.read_bytes()[:100])


@pytest.mark.parametrize(
    ("harm", "problem"), [(relabel, "changed"), (cut_an_image, "missing"), (shutil.rmtree, "missing")]
)
def test_a_test_set_that_changes_costs_no_model_and_the_result_says_so(
    site, few_cells, tmp_path, caplog, harm, problem
):
    test = write_cells(tmp_path / "test", 6, 1, seed=3)
    run = Run(site, few_cells, changes={"data.test": str(test), "training.rounds": 2})
    run.stop_in("statistics", 1)
    harm(test)
    result = run.go()
    assert "test set" in caplog.text
    assert result.test_set == problem
    assert "changed after" in result.test.source if problem == "changed" else result.test is None
    for folder in (run.folder, site.nodes["a"].run_folder(run.study)):
        assert load_model(folder).classes == site.classes
        assert all(f"test set was {problem}" in (folder / name).read_text() for name in (REPORT, SUMMARY))


def test_a_test_set_is_known_by_its_images_and_not_by_its_place(site, few_cells, tmp_path):
    test = write_cells(tmp_path / "test", 6, 1, seed=3)
    run = Run(site, few_cells, changes={"data.test": str(test), "training.rounds": 2})
    run.stop_in("statistics", 1)
    first = run.job().test_pin
    run.plan = run.plan.changed({"data.test": str(write_cells(tmp_path / "other", 6, 1, seed=4))})
    assert run.job().test_set_problem(first) == "changed"
    run.plan = run.plan.changed({"data.test": str(test.rename(tmp_path / "moved"))})
    result = run.go()
    assert (result.test_set, result.test.source) == (None, "the server's test set")


def test_a_damaged_model_is_neither_handed_over_nor_kept_and_a_hospitals_copy_is_mended(site, few_cells):
    run = Run(site, few_cells, changes={"training.rounds": 1})
    job, result = run.job(), run.go()
    whole, copy = (run.folder / MODEL).read_bytes(), site.nodes["a"].run_folder(run.study) / MODEL
    zero_the_end(copy)
    with pytest.raises(UserError, match="does not match its hash"):
        load_model(copy.parent)

    finish = Finish(digest=run.study.digest, outcome=Outcome(history=result.history, test=None))
    assert ask(site, "a", FINISH, finish, copy.read_bytes()) == Refusal.MALFORMED
    zero_the_end(run.folder / MODEL)
    with pytest.raises(UserError, match="does not match its hash"):
        site.run(job)
    (run.folder / MODEL).unlink()
    with pytest.raises(UserError, match="is missing"):
        site.run(job)

    shutil.copy(site.nodes["b"].run_folder(run.study) / MODEL, run.folder)
    run.go()
    assert (copy.read_bytes(), read_result(copy.parent)) == (whole, result)


@pytest.mark.parametrize("name", [MODEL, STUDENT])
def test_every_command_refuses_a_damaged_model(tmp_path, few_cells, name):
    run = write_finished(tmp_path)
    (run / MODEL).rename(run / name)
    zero_the_end(run / name)
    for command, *rest in (["predict", few_cells], ["evaluate", few_cells], ["export"], ["serve", "--listen"]):
        rest += [free_address()] * (command == "serve")
        assert (
            f"{name} is damaged: its content does not match its hash" in in_process(command, run, *rest, status=2).err
        )


def test_a_flip_in_a_models_description_is_noticed(tmp_path):
    whole = (path := write_finished(tmp_path) / MODEL).read_bytes()
    for place in range(8 + int.from_bytes(whole[:8], "little")):
        path.write_bytes(flipped(whole, place, place % 8))
        with pytest.raises(UserError, match="is damaged"):
            Classifier.open(path)
        with pytest.raises(UserError, match="is damaged"):
            read_products(tmp_path)


def test_damaged_votes_are_refused(tmp_path):
    (tmp_path / VOTES).write_bytes(NoisyVotes(np.ones((3, 2)), 1.0).encoded("a" * 64, ["b" * 64] * 3))
    assert NoisyVotes.open(tmp_path / VOTES).totals.sum() == 6
    zero_the_end(tmp_path / VOTES)
    for read in (lambda: NoisyVotes.open(tmp_path / VOTES), lambda: read_products(tmp_path)):
        with pytest.raises(UserError, match="does not match its hash"):
            read()
