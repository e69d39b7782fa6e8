"""`audit` finds an honest hospital near its claim, and catches one that is sabotaged."""

import contextlib
import functools
import itertools
import json
import math

import numpy as np
import pytest

from dopafed.simulation.audit.attack import audit, by_gaussian_fit, by_guesses, from_guesses
from dopafed.simulation.audit.canaries import ROUTES
from dopafed.simulation.audit.membership import attacked
from dopafed.simulation.demo import write_cells
from dopafed_client.boundary import release
from dopafed_client.boundary import vector_sources as walk
from dopafed_client.boundary.release import Agreement
from dopafed_common.display import silent
from dopafed_common.privacy import integers
from dopafed_common.privacy.accounting import gaussian_mu
from dopafed_common.privacy.masks import Masker
from dopafed_common.privacy.noise import Stream
from dopafed_common.study.plan import Plan
from programs import in_process

PLAN = Plan().changed(
    {"classes": ["a", "b"], "hospitals": list("abcde"), "training.rounds": 4, "evaluation.share": 0.0}
)


@pytest.fixture(autouse=True)
def _pinned_noise(monkeypatch):
    """An honest hospital is accused once in some thousand audits."""
    keys = itertools.count()
    monkeypatch.setattr(release, "fresh_stream", lambda: Stream(next(keys).to_bytes(32)))


def audited(canaries=4096, routes=ROUTES[:1], **changes):
    plan = PLAN.changed({key.replace("__", "."): value for key, value in changes.items()})
    return audit(plan, canaries, np.random.default_rng(0), silent, routes)


@pytest.mark.parametrize(
    "changes", [{}, {"privacy__colluders": 0}, {"privacy__hospitals_per_patient": 2}], ids=["default", "c=0", "m=2"]
)
def test_an_honest_hospital_comes_close_to_its_claim(changes):
    found = audited(10_000, **changes)
    assert 2.4 <= found.lower_bound <= found.claimed <= 3
    assert 0.5 < found.guesses.epsilon < found.gaussian_fit.epsilon
    assert not found.refuted


@pytest.mark.parametrize("route", ROUTES[1:])
def test_so_do_the_other_routes(route):
    found = audited(8192, [route])
    assert 2.4 <= found.lower_bound <= found.claimed <= 3


def clipping_by_the_input_alone(patch):
    scales = integers._scales
    patch(integers, "_scales", lambda factors, *rest: (scales(factors[-1:], *rest)[0], factors))


def clipping_teachers_like_patients(patch):
    patch(integers, "_scales", lambda factors, bound, stretch=1, scales=integers._scales: scales(factors, bound))


def trusting_every_listed_hospital(patch):
    accept = Agreement.accept
    patch(Agreement, "accept", lambda own, roster, _: accept(own, roster, own.study.terms.hospitals.values()))


def starting_again_after_a_failure(patch):
    def vectors_of(canaries, chosen):
        with contextlib.suppress(MemoryError):
            yield from canaries.vectors(chosen)
        yield from walk.vectors_of(canaries, chosen)

    patch(release, "vectors_of", vectors_of)


@pytest.mark.parametrize(
    ("sabotage", "routes"),
    [
        (clipping_by_the_input_alone, {"factors"}),
        (clipping_teachers_like_patients, {"teachers"}),
        (starting_again_after_a_failure, {"patients", "factors", "teachers", "invented"}),
        (trusting_every_listed_hospital, {"invented"}),
    ],
)
def test_sabotage_is_caught_on_the_routes_that_it_touches(sabotage, routes, monkeypatch):
    sabotage(monkeypatch.setattr)
    found = audited(4096, ROUTES, training__rounds=2)
    assert {name for name, one in found.routes.items() if one.lower_bound > one.claimed} == routes
    assert found.refuted


def test_a_hospital_that_samples_comes_near_its_claim():
    found = audited(training__sampling_rate=0.5)
    assert 1.5 < found.lower_bound <= found.claimed


def divided_twice(patch):
    patch(release, "share_variance", lambda stage, k, c: integers.share_variance(stage, k, c) // k)


def summing(clip):
    def total(blocks, stage, neighbours):
        sums = (clip(rows / stage.bound).sum(axis=0) for rows in blocks)
        return (sum(sums, np.zeros(stage.dimension)) * integers.GRID).astype(int)

    return total


def unclipped(patch):
    patch(release, "clipped_sum", summing(lambda rows: rows))


def clipped_by_coordinate(patch):
    patch(release, "clipped_sum", summing(lambda rows: rows.clip(-1, 1)))


def reusing_noise(period):
    """The five hospitals release in turn, so 5 is each one's noise in every round, and 4 passes it between them."""

    def sabotage(patch):
        keys = itertools.cycle(range(period))
        patch(release, "fresh_stream", lambda: Stream(next(keys).to_bytes(32)))

    return functools.update_wrapper(sabotage, reusing_noise)


def unmasked(patch):
    patch(Masker, "mask", lambda _, values, __: values.view(np.uint64))


def reusing_masks(patch):
    patch(Masker, "mask", lambda self, values, _, mask=Masker.mask: mask(self, values, b""))


def never_sampling(patch):
    patch(release, "poisson_sample", lambda population, *_: np.arange(population))


@pytest.mark.parametrize(
    "sabotage",
    [
        divided_twice,
        unclipped,
        clipped_by_coordinate,
        *map(reusing_noise, (1, 4, 5, 10)),
        unmasked,
        reusing_masks,
        never_sampling,
    ],
)
def test_sabotage_is_caught(sabotage, monkeypatch):
    sabotage(monkeypatch.setattr)
    found = audited(2048, training__sampling_rate=0.5 if sabotage is never_sampling else 1.0)
    assert found.refuted
    assert found.lower_bound > 1.2 * found.claimed


def test_noise_that_ignores_the_colluders_is_caught(monkeypatch):
    monkeypatch.setattr(release, "share_variance", lambda stage, k, _: integers.share_variance(stage, k, 0))
    assert audited(privacy__colluders=3).refuted


def test_the_command_prints_both_figures_and_fails_on_a_false_claim(monkeypatch):
    quick = "audit", "--epsilon", 2, "--rounds", 2, "--canaries", 2000
    found = json.loads(in_process(*quick, "--json").out)
    assert 1 < found["lower_bound"] < 1.2 * found["claimed"] <= 2.4
    assert list(found["routes"]) == ["patients", "factors", "teachers", "invented"]
    clipping_by_the_input_alone(monkeypatch.setattr)
    assert "REFUTED" in in_process(*quick, status=1).out
    assert "Raise --hospitals" in in_process("audit", "--colluders", 4, "--hospitals-per-patient", 2, status=2).err


def test_the_count_of_guesses_gives_the_closed_form_and_allows_for_delta():
    chance = 0.05 ** (1 / 100)
    assert from_guesses(100, 100, 100, 0, 0.05) == pytest.approx(math.log(chance / (1 - chance)), abs=1e-4)
    assert from_guesses(1000, 100, 75, 1e-4, 0.05) == pytest.approx(0.673, abs=1e-3)  # The paper's own example.
    assert from_guesses(100, 100, 50, 0, 0.05) == 0


def test_the_bounds_are_wrong_no_more_often_than_they_say():
    random, mu, fits = np.random.default_rng(0), gaussian_mu(3, 1e-5), []
    for _ in range(400):
        included = random.random(2000) < 0.5
        fits.append(by_gaussian_fit(mu * included + random.normal(size=2000), included, 1e-5, 0.1))
    assert 0.06 < np.mean(np.array(fits) > 3) < 0.14
    assert by_guesses(random.normal(size=2000), included, 1e-5, 0.05) == 0


def test_the_membership_attack_finds_what_is_there_and_nothing_else():
    random = np.random.default_rng(0)
    members, confidence = random.random((32, 300)) < 0.5, random.normal(size=(32, 300)) + 10 * random.normal(size=300)
    assert attacked(confidence, members) == pytest.approx((0.5, 0.01), abs=0.02)
    assert attacked(confidence + 6 * members, members) == pytest.approx((1, 1), abs=0.03)


def test_a_private_model_tells_less_of_its_members(tiny_backbone, tmp_path):
    cells = write_cells(tmp_path / "cells", patients=60, images_each=1)
    (tmp_path / "study.toml").write_text(
        f'model = {{ name = "{tiny_backbone}", image_size = 32 }}\ntraining.rounds = 30'
    )
    flags = "--membership", cells, "--study", tmp_path / "study.toml", "--epsilon", 0.5, "--models", 16, "--json"
    found = json.loads(in_process("audit", *flags).out)
    assert abs(found["private"]["auc"] - 0.5) < 0.07 < found["not_private"]["auc"] - 0.5
