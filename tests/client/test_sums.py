"""What the hospitals add up, with the noise taken out by the test."""

import copy
import dataclasses
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch.nn.functional import cross_entropy

from dopafed_client.boundary.batches import HeadSource
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.model import weights_of
from dopafed_common.privacy import integers
from dopafed_common.privacy.integers import GRID, MAX_PATIENTS, Products, decode, sensitivity
from dopafed_common.privacy.noise import largest_sample
from hand_made import (
    CNN,
    Constant,
    clipped,
    gradients_for,
    head,
    make_hospitals,
    make_study,
    random_cohort,
    random_network,
    run_round,
    stage,
    take_noise_out,
    with_intruder,
)

MODELS = pytest.mark.parametrize("model", [CNN, head(768), head(40, 8)], ids=["cnn", "head", "projected"])


def central_opacus(network, cohorts, bound):
    """Opacus' own clipped sum on the pooled data, and how many patients it clipped."""
    private = GradSampleModule(copy.deepcopy(network), loss_reduction="sum")
    optimiser = DPOptimizer(
        torch.optim.SGD(private.parameters(), lr=0),
        noise_multiplier=0,
        max_grad_norm=bound,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    inputs, labels = torch.cat([c.inputs for c in cohorts]), torch.cat([c.labels for c in cohorts])
    cross_entropy(private(inputs), labels, reduction="sum").backward()
    sizes = [len(group) for cohort in cohorts for group in cohort.groups]
    for parameter in private.parameters():
        parameter.grad_sample = torch.stack([images.mean(0) for images in parameter.grad_sample.split(sizes)])
    lengths = torch.cat([p.grad_sample.flatten(1) for p in private.parameters()], dim=1).norm(dim=1)
    optimiser.clip_and_accumulate()
    return torch.cat([p.summed_grad.flatten() for p in private.parameters()]).numpy(), lengths


@MODELS
@pytest.mark.parametrize("unit", ["image", "patient"])
def test_the_unmasked_sum_is_central_opacus_clipped_sum(model, unit, tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    sizes = [[1] * 700, [1] * 3, []] if unit == "image" else [[1, 600, 2, 64, 1, 1], [3] * 30, []]
    cohorts = [random_cohort(model, patients, seed) for seed, patients in enumerate(sizes)]
    network = random_network(model)
    bound = float(central_opacus(network, cohorts, 1.0)[1].median())  # So that only some are clipped.
    study, identities = make_study(model=model, unit=unit, bound=bound)

    total = run_round(make_hospitals(tmp_path, study, identities, cohorts), query=weights_of(network))

    expected, _ = central_opacus(network, cohorts, bound)
    found = decode(total.view(np.uint64), study.terms.stages[1])
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


def test_statistics_count_patients_and_not_images(tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    cohort = replace(random_cohort(CNN, [4, 1, 1]), labels=torch.tensor([0, 0, 0, 1, 2, 1]))
    study, identities = make_study(bound=1.0)
    total = run_round(make_hospitals(tmp_path, study, identities, [cohort] * 3), stage="statistics")
    assert (total / GRID).tolist() == [3 * 0.75, 3 * 1.25, 3]


@pytest.mark.parametrize("sign", [1, -1])
def test_thirty_hospitals_at_their_worst_do_not_overflow(sign, tmp_path, monkeypatch):
    study, identities = make_study(30, noise_multiplier=1e4)
    statistics = study.terms.stages[0]
    monkeypatch.setattr(
        "dopafed_client.boundary.release.discrete_gaussian",
        lambda variance, count, _: np.full(count, sign * largest_sample(variance)),
    )
    hospitals = make_hospitals(tmp_path, study, identities, trusted=[])
    for hospital in hospitals:
        hospital.sources["statistics"] = Constant(np.broadcast_to([sign * 1e9, 0, 0], (MAX_PATIENTS, 3)))

    total = run_round(hospitals, stage="statistics")

    worst = 30 * (MAX_PATIENTS * GRID + largest_sample(integers.share_variance(statistics, 1, 1)))
    assert int(total[0]) == pytest.approx(sign * worst, abs=30 * 2**11)
    assert decode(total.view(np.uint64), statistics)[0] == pytest.approx(sign * worst * statistics.bound / GRID)


def test_a_study_that_could_overflow_is_refused_up_front():
    with pytest.raises(UserError, match="overflow"):
        make_study(noise_multiplier=1e8)


def others_are_unchanged(model, value, images):
    study, _ = make_study(model=model)
    cohort = random_cohort(model, [1, 5, 70, 1, 1, 2] * 2)

    def vectors(cohort):
        gradients = gradients_for(cohort, study.terms, Machine())
        gradients.take_query(weights_of(random_network(model)))
        return np.concatenate(list(gradients.vectors(np.arange(gradients.size))))

    before, after = vectors(cohort), vectors(with_intruder(cohort, value, images, place=1))
    return np.array_equal(before, np.delete(after, 1, axis=0))


@MODELS
@pytest.mark.parametrize("value", [0.7, 1e6, 3e38, float("inf"), float("nan")])
@pytest.mark.parametrize("images", [1, 7, 601])
def test_one_patient_changes_no_other_patients_vector(model, value, images):
    assert others_are_unchanged(model, value, images)


def one_bit_off_in_one_row(rows):
    return torch.arange(len(rows)) == 6


def one_bit_off_by_address(rows):
    return torch.tensor([row.data_ptr() % 64 == 0 for row in rows])


def one_bit_off_by_shape(rows):
    return torch.full((len(rows),), len(rows) % 3 == 0)


@pytest.fixture(params=[one_bit_off_in_one_row, one_bit_off_by_address, one_bit_off_by_shape])
def uneven_kernels(request, monkeypatch):
    def uneven(kernel):
        def wrapped(rows, *arguments, **options):
            results = kernel(rows, *arguments, **options)
            return results * (1 + 2**-23 * request.param(rows))[:, None]

        return wrapped

    for name in ("linear", "normalize"):
        monkeypatch.setattr(torch.nn.functional, name, uneven(getattr(torch.nn.functional, name)))


@MODELS
@pytest.mark.usefixtures("uneven_kernels")
def test_nor_does_it_with_kernels_that_treat_rows_differently(model):
    assert others_are_unchanged(model, 0.7, 1)


@pytest.mark.parametrize("name", ["statistics", "training"])
@pytest.mark.parametrize("value", [1e6, float("nan")])
@pytest.mark.parametrize("images", [1, 601])
def test_one_patient_moves_the_sum_by_at_most_the_bound(name, value, images, tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    model = head()
    cohorts = [random_cohort(model, [1, 4, 9], seed) for seed in range(3)]
    query = weights_of(random_network(model)) if name == "training" else b""
    totals = []
    for first in (cohorts[0], with_intruder(cohorts[0], value, images, place=2)):
        study, identities = make_study(model=model, bound=0.01)
        totals.append(run_round(make_hospitals(tmp_path, study, identities, [first, *cohorts[1:]]), 1, query, name))

    moved = np.linalg.norm(totals[1] - totals[0])
    assert moved <= sensitivity(next(s for s in study.terms.stages if s.name == name))
    assert moved == pytest.approx(0 if np.isnan(value) else GRID, abs=20)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(arrays(np.float64, st.tuples(st.integers(1, 6), st.just(5))), st.sampled_from([1e-6, 0.5, 1e6]))
def test_no_floats_at_all_pass_the_sensitivity(rows, bound):
    planned = stage(dimension=5, bound=bound)
    assert np.linalg.norm(clipped([rows], planned) - clipped([rows[1:]], planned)) <= sensitivity(planned)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(arrays(np.float32, st.tuples(st.integers(1, 6), st.just(5))), st.sampled_from([1e-6, 0.5, 1e6]))
def test_nor_do_products_which_sum_like_their_rows(factors, bound):
    planned, left, right = stage(dimension=6, bound=bound), factors[:, :2], factors[:, 2:]
    total = clipped([Products(left, right)], planned)
    assert np.linalg.norm(total - clipped([Products(left[1:], right[1:])], planned)) <= sensitivity(planned)
    rows = np.einsum("ik,if->ikf", left.astype(float), right.astype(float)).reshape(-1, 6)
    assert np.abs(total - clipped([rows], planned)).max() <= 1


@pytest.mark.parametrize("model", [head(768), head(40, 8)], ids=["head", "projected"])
@pytest.mark.usefixtures("uneven_kernels")
def test_by_image_a_heads_factors_depend_on_no_other_image_and_follow_the_query(model):
    terms, cohort = make_study(model=model, unit="image")[0].terms, random_cohort(model, [1] * 600)

    def factors(gradients, seed, chosen):
        gradients.take_query(weights_of(random_network(model, seed)))
        return np.concatenate([np.hstack(block) for block in gradients.vectors(chosen)])

    alone, crowded = (HeadSource(c, terms) for c in (cohort, with_intruder(cohort, float("nan"), 1, place=1)))
    factors(crowded, 0, np.arange(601))
    before = factors(alone, 1, np.arange(600))
    assert np.array_equal(np.delete(factors(crowded, 1, np.arange(601)), 1, axis=0), before)
    assert np.array_equal(factors(alone, 1, np.arange(3, 600, 7)), before[3::7])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("unit", ["image", "patient"])
def test_the_largest_weights_overflow_on_no_patient(unit):
    terms, network = make_study(model=(model := head(768)), unit=unit)[0].terms, random_network(model)
    network.direction.zero_()
    gradients, sums = gradients_for(random_cohort(model, [1] * 3), terms, Machine()), []
    for value in (3e38, 0):  # Either way, all classes are equally likely.
        network.linear.weight.data.fill_(value)
        gradients.take_query(weights_of(network))
        sums.append(clipped(gradients.vectors(np.arange(3)), terms.stage("training")))
    assert np.array_equal(*sums)


def test_a_release_that_cannot_be_recorded_is_not_returned(tmp_path):
    hospitals = make_hospitals(tmp_path, *make_study())
    hospitals[0].ledger._chain._database.execute("PRAGMA query_only = ON")
    with pytest.raises(UserError, match="cannot be used"):
        run_round(hospitals, stage="statistics")


def test_the_sensitivity_covers_the_worst_rounding():
    """Every coordinate of the others' sum sits just below a half, and the new patient's just above a whole."""
    size = 6000**2 + 1
    planned = stage(dimension=size, bound=1.0)
    others, patient = np.full((1, size), 0.499 / GRID), np.full((1, size), 2796.002 / GRID)
    moved = np.linalg.norm(clipped([others, patient], planned) - clipped([others], planned))
    assert GRID + integers._FLOAT_ERROR < moved <= sensitivity(planned)


def test_the_measured_sampling_rate_is_the_accounted_one(tmp_path, monkeypatch):
    take_noise_out(monkeypatch)
    rounds, patients = 100, 2000
    study, identities = make_study(rounds=rounds, sampling_rate=0.1, bound=1.0)
    # Patients of class a have three images and those of class b one, so each coordinate counts sampled patients.
    cohort = random_cohort(CNN, [3, 1] * (patients // 2))
    cohort = dataclasses.replace(cohort, labels=torch.tensor([0, 0, 0, 1] * (patients // 2)))
    hospitals = make_hospitals(tmp_path, study, identities, [cohort] * 3)

    counts = np.array([run_round(hospitals, number, stage="statistics") for number in range(1, rounds + 1)]) / GRID

    accounted = hospitals[0].ledger.accounts()[study.digest].approval.stages[0].sampling_rate
    assert counts.mean(axis=0)[:2] / (3 * patients / 2) == pytest.approx([accounted] * 2, rel=0.03)
    assert counts[:, 0].var() == pytest.approx(3000 * 0.1 * 0.9, rel=0.7)
