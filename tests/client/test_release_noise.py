"""The noise in what the server sees."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dopafed_client.boundary.release import Agreement
from dopafed_common.models.model import weights_of
from dopafed_common.privacy.integers import GRID
from dopafed_common.privacy.noise import Stream
from hand_made import (
    Constant,
    head,
    make_hospitals,
    make_study,
    random_cohort,
    random_network,
    roster_of,
    run_round,
    summed,
)

WIDE = head(65_535)
QUERY = weights_of(random_network(WIDE))
NOISE = 2.0


def planned_variance(hospitals, colluders):
    return (NOISE * GRID) ** 2 * hospitals / (hospitals - colluders)


@pytest.mark.parametrize("colluders", [0, 1])
def test_zero_input_gives_the_planned_variance_in_every_coordinate(colluders, tmp_path, monkeypatch):
    """Two per cent in each coordinate takes 40,000 rounds, so the streams are pinned and the disk is left out."""
    keys = itertools.count()
    monkeypatch.setattr("dopafed_client.boundary.release.fresh_stream", lambda: Stream(next(keys).to_bytes(32)))
    study, identities = make_study(2, colluders=colluders, quorum=2, rounds=40_000)
    hospitals = make_hospitals(tmp_path, study, identities)
    for hospital in hospitals:
        hospital.sources["statistics"] = Constant(np.zeros((4, 3)))
        hospital.ledger = SimpleNamespace(
            trusted=hospital.ledger.trusted().copy,
            check_round=lambda *_: None,
            begin_round=lambda *_: None,
            record=lambda _: None,
        )

    totals = np.array([run_round(hospitals, number, stage="statistics") for number in range(1, 40_001)], dtype=float)

    assert (totals**2).mean(axis=0) == pytest.approx([planned_variance(2, colluders)] * 3, rel=0.02)


@pytest.mark.parametrize("colluders", [0, 1])
@pytest.mark.parametrize("batch", ["zeros", "nobody sampled", "no patients"])
@pytest.mark.parametrize("present", [3, 5])
def test_every_part_of_a_long_vector_gets_the_planned_variance(colluders, batch, present, tmp_path):
    study, identities = make_study(5, WIDE, colluders=colluders, sampling_rate=1e-5 if "sampled" in batch else 1.0)
    cohorts = [random_cohort(WIDE, [1] if "sampled" in batch else [])] * 5
    hospitals = make_hospitals(tmp_path, study, identities, cohorts)[:present]
    if batch == "zeros":
        for hospital in hospitals:
            hospital.sources["training"] = Constant(np.zeros((2, study.terms.stages[1].dimension)))

    squares = np.array([run_round(hospitals, number, QUERY) for number in range(1, 7)], dtype=float) ** 2

    planned = planned_variance(present, colluders)
    assert squares.reshape(6, 6, -1).mean(axis=(0, 2)) == pytest.approx([planned] * 6, rel=0.02)
    assert squares.mean(axis=0).min() > 1e-4 * planned


def correlation(first, second):
    return abs(np.corrcoef(first, second)[0, 1])


def test_noise_is_fresh_across_seeds_rounds_restarts_and_hospitals(tmp_path, monkeypatch):
    study, identities = make_study(model=WIDE)
    hospitals = make_hospitals(tmp_path, study, identities)
    (tmp_path / "twins").mkdir()
    twins = make_hospitals(tmp_path / "twins", study, identities)
    monkeypatch.setattr("dopafed_common.privacy.masks.Masker.mask", lambda _, values, __: values.view(np.uint64))

    def noise_of(group, number):
        for hospital in group:
            torch.manual_seed(0)
            np.random.seed(0)
            random.seed(0)
            yield hospital.answer(roster_of(group), number, QUERY).view(np.int64)

    shares = [*noise_of(hospitals, 1), *noise_of(hospitals, 2), *noise_of(twins, 1)]
    for hospital, (name, identity) in zip(hospitals, identities.items(), strict=True):
        hospital.agreement = Agreement.new(study, name, identity)
    shares += noise_of(hospitals, 3)

    assert max(itertools.starmap(correlation, itertools.combinations(shares, 2))) < 0.015


def test_one_more_patient_changes_neither_the_noise_nor_the_message_size(tmp_path):
    sizes, variances = set(), []
    for patients in (0, 1, 2):
        study, identities = make_study(model=WIDE)
        hospitals = make_hospitals(tmp_path, study, identities, [random_cohort(WIDE, [2] * patients)] * 3)
        replies = [hospital.answer(roster_of(hospitals), 1, QUERY) for hospital in hospitals]
        sizes |= {reply.nbytes for reply in replies}
        variances.append(summed(replies).view(np.int64).var())
    assert sizes == {8 * study.terms.stages[1].dimension}
    assert variances == pytest.approx([planned_variance(3, 1)] * 3, rel=0.02)
