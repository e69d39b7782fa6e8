"""The time that a node takes follows from the study, the machine and the capacity. No test here reads a real clock."""

import sys
from contextlib import closing, contextmanager, nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dopafed_client.boundary import blanks, cohort, pacing, release
from dopafed_client.boundary.pacing import Capacity, Pacer, wait_until
from dopafed_client.boundary.release import Agreement
from dopafed_client.catalogue.stored import rough_bound
from dopafed_client.consent import approval, datasets
from dopafed_client.consent.exclusion import exclude
from dopafed_client.home.purge import purging_seconds
from dopafed_client.node.worker import Worker
from dopafed_common.data.example_types import IMAGE
from dopafed_common.display import EMBEDDING
from dopafed_common.errors import RunError, UserError
from dopafed_common.inputs.backbones.embedding import Backbone
from dopafed_common.inputs.kinds import Pixels
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.privacy.masks import Masker
from dopafed_common.wire.messages import Refusal, Refused, Round
from local_site import participant_of
from lone_node import LoneNode, write_table
from programs import eventually


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when the test moves it, or a window sleeps."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + max(seconds, 1e-9))
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(pacing, "wait_until", wait_until)
    monkeypatch.setattr(pacing.random.SystemRandom, "uniform", lambda _, least, most: most)
    return clock


@pytest.mark.parametrize(("work", "length"), [(0, 10), (9.9, 10), (10.1, 20), (19, 20), (70, 80)])
@pytest.mark.parametrize("fails", [False, True])
def test_a_window_has_one_length_unless_it_must_be_doubled(clock, work, length, fails):
    with suppress(KeyError), pacing.padded_to(8):
        clock.sleep(work)
        if fails:
            raise KeyError
    assert clock.now == pytest.approx(length)


def test_a_window_is_filled_with_work_that_ends_in_time(clock):
    with pacing.padded_to(80, fill=lambda: (clock.sleep(7), filled.append(clock.now))):
        filled = []
    assert clock.now == pytest.approx(100)
    assert filled[-1] > 100 - 3 * 7


def test_no_two_windows_are_equally_long(monkeypatch):
    deadlines = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(pacing, "wait_until", lambda deadline, *_: deadlines.append(deadline))
    for _ in range(50):
        with pacing.padded_to(8):
            pass
    assert len(set(deadlines)) == 50
    assert 8 <= min(deadlines) <= max(deadlines) <= 10


def test_a_capacity_is_never_too_small_and_one_image_seldom_changes_it():
    keys = [bytes([number]) * 32 for number in range(200)]
    for size in (0, 96, 127, 128, 900, 1024, 1025):
        bounds = np.array([[rough_bound(size + more, "files", key) for more in (0, 1)] for key in keys])
        assert (bounds[:, 0] >= size).all()
        assert (bounds[:, 0] <= max(128, 8 / 3 * size)).all()
        assert np.mean(bounds[:, 0] != bounds[:, 1]) <= 0.06  # Four times its share of 128 is 0.03.


class Windows:
    """Notes the length of every window, with each trial on blanks counted as a millisecond, and who reads outside."""

    def __init__(self, monkeypatch):
        self.lengths, self.outside, self.embedded, self._depth = [], [], 0, 0

        @contextmanager
        def padded_to(seconds, *_):
            self.lengths.append(round(seconds, 9))
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

        def min_cpu_seconds(*trials, real=blanks.min_cpu_seconds):
            real(*trials)
            return 1e-3

        monkeypatch.setattr(pacing, "padded_to", padded_to)
        monkeypatch.setattr(blanks, "min_cpu_seconds", min_cpu_seconds)
        # How long the decoding took differs by chance.
        monkeypatch.setattr("dopafed_client.catalogue.reading.time", SimpleNamespace(monotonic=lambda: 0.0))
        watched = [(InputReader, "read"), (approval, "select"), (Worker, "_file_list"), (cohort.Cohort, "erase")]
        for owner, name in [*watched, (release, "poisson_sample"), (release, "clipped_sum")]:
            monkeypatch.setattr(owner, name, self._watched(getattr(owner, name)))

    def _watched(self, function):
        def watched(*arguments, **options):
            if not self._depth:
                self.outside.append(function.__name__)
            return function(*arguments, **options)

        return watched


def ready(participant, study):
    def key():
        try:
            return participant.offer(study.document)
        except Refused as refused:
            if refused.refusal is not Refusal.PREPARING:
                raise

    return eventually(key)


def node_with(folder, targets=0):
    folder.mkdir(exist_ok=True)
    rows = [f"{number}.png,{'xy'[number % 2]},p{number}" for number in range(6)]
    node = LoneNode(folder / "home")
    node.add(write_table(folder / "scans", *rows, *(f"t{number}.png,rare,target" for number in range(targets))))
    return node


@pytest.fixture
def head(tiny_backbone):
    return {"model__name": str(tiny_backbone), "model__image_size": 32, "classes": ["x", "y", "rare"]}


@pytest.mark.parametrize("settings", [{}, {"model__name": "cnn", "training__sampling_rate": 0.5}], ids=["head", "cnn"])
def test_neighbours_have_the_same_windows_and_read_no_patient_outside_them(tmp_path, head, settings, monkeypatch):
    windows, found = Windows(monkeypatch), []
    monkeypatch.setattr(Agreement, "accept", lambda *_: 1)  # The other hospitals have no keys.
    monkeypatch.setattr(Masker, "mask", lambda _, total, __: total)
    for targets in (0, 3):
        node = node_with(tmp_path / str(targets), targets)
        study = node.propose(**head | settings)
        approval.approve(node.home, study.digest, None)
        with closing(participant_of(node.home)) as participant:
            key = ready(participant, study)
            query = weights_of(build(study.terms.model, 3))
            for number in (1, 2):
                request = Round(digest=study.digest, stage="training", number=number, roster=[key])
                participant.answer(request.model_dump_json(), query)
                if number == 1:
                    exclude(node.home, ["p1"], None)
        found.append(windows.lengths)
        windows.lengths = []
    assert found[0] == found[1]
    assert len(found[0]) == 7  # Two to approve, two to get ready, two rounds and an exclusion.
    assert not windows.outside


def test_a_window_grows_with_the_capacity_and_with_an_empty_cache(tmp_path, head, monkeypatch):
    windows, node = Windows(monkeypatch), node_with(tmp_path)

    def getting_ready(capacity, is_cached):
        monkeypatch.setattr(datasets, "capacity_of", lambda *_: Capacity(files=capacity))
        node.update(tmp_path / "scans")
        study = node.propose(**head)
        approval.approve(node.home, study.digest, None)
        for path in [] if is_cached else node.home.cache.glob("*.sqlite*"):
            path.unlink()
        with closing(participant_of(node.home)) as participant:
            ready(participant, study)
        seconds = windows.lengths[-1]
        approval.withdraw(node.home, study.digest)
        return seconds

    usual = getting_ready(128, True)
    assert getting_ready(1024, True) > 4 * usual
    assert getting_ready(128, False) == pytest.approx(usual + 1.5 * (128 + 2) * 1e-3)  # A blank follows each 64 images.


def count_embeddings(monkeypatch, fails=lambda _: False):
    seen = []

    def embed(backbone, pixels, key="", real=Backbone.embed):
        seen.append(pixels)
        if fails(pixels):
            raise ValueError("not this one")
        return real(backbone, pixels)

    monkeypatch.setattr(Backbone, "embed", embed)
    return seen


def test_the_images_are_embedded_before_the_confirmation_and_never_by_the_node(tmp_path, head, monkeypatch):
    node = node_with(tmp_path)
    study = node.propose(**head)
    (unlucky,) = InputReader(Pixels(32, None), node.home.machine("cpu")).read([tmp_path / "scans" / "0.png"])
    seen = count_embeddings(monkeypatch, lambda pixels: np.array_equal(pixels, unlucky))

    def confirm(uses):
        assert "selects 5 examples" in uses[0]
        assert "The backbone fails on" in uses[1]
        with closing(node.home.ledger()) as ledger:
            assert not ledger.accounts()
        exclude(node.home, ["p1"], None)  # This purges, and must spare the others' features.
        seen.clear()
        return True

    approval.approve(node.home, study.digest, None, confirm=confirm)
    assert node.patients() == ["p2", "p3", "p4", "p5"]
    with closing(participant_of(node.home)) as participant:
        ready(participant, study)
    assert not seen


def test_a_patient_who_is_excluded_while_an_approval_embeds_is_embedded_no_more(tmp_path, head, monkeypatch):
    node, seen = node_with(tmp_path), count_embeddings(monkeypatch)
    (of_p5,) = InputReader(Pixels(32, None), node.home.machine("cpu")).read([tmp_path / "scans" / "5.png"])
    monkeypatch.setitem(vars(IMAGE), "max_at_once", 2)

    def progress(job, done, total):
        if (job, done, total) == (EMBEDDING, 2, 6):
            exclude(node.home, ["p5"], None)

    approval.approve(node.home, node.propose(**head).digest, None, progress=progress)
    assert node.patients() == ["p0", "p1", "p2", "p3", "p4"]
    assert not any(np.array_equal(pixels, of_p5) for pixels in seen)


@pytest.mark.parametrize("fault", ["storage", "memory"])
def test_a_fault_of_the_machine_while_embedding_takes_nobody_out_of_the_study(tmp_path, head, monkeypatch, fault):
    node = node_with(tmp_path)

    def without_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def progress(job, done, total):
        if (job, done, fault) == (EMBEDDING, 0, "storage"):
            (tmp_path / "scans").rename(tmp_path / "unmounted")
        elif (job, done) == (EMBEDDING, 0):
            monkeypatch.setattr(Backbone, "embed", without_memory)

    with pytest.raises(RunError, match="cannot do") if fault == "memory" else nullcontext():
        approval.approve(node.home, node.propose(**head).digest, None, progress=progress)
    assert len(node.patients()) == 6 if fault == "storage" else node.charged() == {"scans": 0}


def test_a_purge_has_time_to_rewrite_the_features_of_the_studies_that_stay_open(tmp_path, head):
    node, seconds = node_with(tmp_path), []
    for _ in range(2):
        approval.approve(node.home, node.propose(**head).digest, None)
        with closing(node.home.ledger()) as ledger:
            seconds.append(purging_seconds(ledger))
            size = ledger.accounts()[node.digest].approval.cache_bytes
    assert size == 128 * 4 * node.home.proposal(node.digest).terms.model.features
    assert seconds[1] - seconds[0] > size * 2e-8 + Capacity().listing_seconds


def test_an_approval_that_is_not_confirmed_leaves_nothing(tmp_path, head, monkeypatch):
    node = node_with(tmp_path)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    assert "selects 6 examples" in node.approve(tmp_path / "scans", status=2, **head).err
    assert node.charged() == {"scans": 0}
    assert not node.home.cache.exists()
    assert "Approved" in node.approve(tmp_path / "scans", "--yes", **head).out


def test_an_update_before_the_confirmation_stops_the_approval(tmp_path):
    node = node_with(tmp_path)
    with pytest.raises(UserError, match="updated meanwhile"):
        approval.approve(
            node.home, node.propose().digest, None, confirm=lambda _: bool(node.update(tmp_path / "scans"))
        )
    assert node.charged() == {"scans": 0}


def test_every_reply_has_a_window_while_a_study_is_prepared(tmp_path, clock, monkeypatch):
    node = node_with(tmp_path)
    approval.approve(node.home, node.propose().digest, None)
    study = node.home.proposal(node.digest)

    def reply_takes():
        start = clock.now
        with participant.window():
            pass
        return clock.now - start

    with closing(participant_of(node.home)) as participant:
        monkeypatch.setattr(Worker, "_prepare", lambda *_: eventually(lambda: is_done) and {})
        is_done = False
        with pytest.raises(Refused):
            participant.offer(study.document)
        waited, is_done = reply_takes(), True
        ready(participant, study)
        assert (waited, reply_takes()) == (pytest.approx(0.3125), 0)


def test_a_machine_without_room_for_the_capacity_waits_however_few_the_patients(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "capacity_of", lambda *_: Capacity(files=2**12))
    node = node_with(tmp_path)
    study = node.propose(model__image_size=128)
    approval.approve(node.home, study.digest, None)
    asked = []

    def full(descriptor, size):
        asked.append(size)
        raise OSError("No space left on device")

    monkeypatch.setattr(pacing, "_allocate", full)
    with closing(participant_of(node.home)) as participant:
        with pytest.raises(Refused, match="local fault"):
            ready(participant, study)
        assert "768 MB of disk" in participant.troubles.current[study.digest]
    assert asked == [2**12 * 3 * 128**2 * 4]


def test_an_approval_needs_disk_for_the_features_of_a_full_dataset(tmp_path, head, monkeypatch):
    monkeypatch.setattr(datasets, "capacity_of", lambda *_: Capacity(files=2**45))
    node = node_with(tmp_path)
    with pytest.raises(RunError, match="lacks that room"):
        approval.approve(node.home, node.propose(**head).digest, None)


def test_a_query_that_was_not_answered_still_lengthens_the_next_window(monkeypatch):
    windows, estimates = Windows(monkeypatch), iter([5.0, 1.0, 1.0])
    walk = blanks.PacedSource(SimpleNamespace(take_query=len), lambda _: next(estimates), Pacer(Capacity()), 0)
    for queries in (2, 1):
        for _ in range(queries):
            walk.take_query(b"")
        with walk.window():
            pass
    assert windows.lengths == [7.51, 1.51]
