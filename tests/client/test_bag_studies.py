"""Studies on bags at a hospital: a patient's vector, a teacher's votes, and the time and room that are set aside."""

import os

import numpy as np
import pytest
import torch

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.pacing import Capacity, Reservation
from dopafed_client.boundary.preparation import over_patients
from dopafed_client.boundary.vector_sources import TeacherSource
from dopafed_client.contributions.votes import teaching
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.model import weights_of
from dopafed_common.stages.table import STAGES
from hand_made import CNN, bag_head, make_study, make_voting_study, random_network


def cohort_of(model, patients):
    """Each patient's bag, of 1 to 40 instances, follows from their number."""
    bags = model.input.allocate(len(patients), None)
    for place, patient in enumerate(patients):
        bags[place] = np.random.default_rng(patient).random((1 + 7 * patient % 40, model.features), np.float32) / 4
    names, groups = [f"p{patient}" for patient in patients], [[place] for place in range(len(patients))]
    return Cohort(model.input.held(bags), torch.tensor(patients) % 3, groups, names, names)


def vectors(source, query):
    source.take_query(query)
    return np.array([block[0].copy() for block in source.vectors(np.arange(source.size))])


@pytest.mark.parametrize("stage", ["statistics", "training"])
def test_a_patients_vector_has_the_same_bits_among_any_others(stage):
    model = bag_head()
    terms, query = make_study(model=model)[0].terms, weights_of(random_network(model)) * (stage == "training")
    everyone, some = (
        vectors(over_patients(terms.stage(stage), [cohort_of(model, patients)], terms, Machine()), query)
        for patients in (list(range(9)), [7, 2])
    )
    assert everyone.any(axis=1).all()
    assert np.array_equal(everyone[[7, 2]], some)
    assert stage == "training" or np.linalg.norm(everyone, axis=1).max() <= 1


def test_one_patient_changes_one_teacher_that_pools():
    model = bag_head()
    terms = make_voting_study(12, model, teachers=3)[0].terms
    teach = teaching(terms, cohort_of(model, list(range(100, 112))).inputs.numpy())
    with_first, without = (
        vectors(TeacherSource(cohort_of(model, list(range(first, 90))), teach, 3, b"key", 36), b"") for first in (0, 1)
    )
    assert np.linalg.norm(with_first, axis=1) == pytest.approx(12**0.5)
    assert (with_first != without).any(axis=1).sum() == 1


def test_the_work_and_the_room_follow_the_capacity_in_instances():
    design = make_study(model=bag_head(max_instances=2**16))[0].terms.design
    (kind,) = STAGES["training"].inputs(design)
    blank = len(kind.blanks(1)[0])
    for instances in (12_800, 1_280_000):
        bounds = Capacity(exams=128, views=instances).bounds(kind)
        assert instances < bounds.examples * blank < 5 * instances + 128 * blank
        assert kind.footprint(bounds).disk == 2 * design.model.features * instances


def test_a_study_of_large_bags_cannot_sample():
    make_study(model=bag_head(max_instances=1024), sampling_rate=0.5)
    with pytest.raises(UserError, match="sampling_rate: should be 1"):
        make_study(model=bag_head(max_instances=1025), sampling_rate=0.5)


@pytest.mark.parametrize("patients", [[0], [5, 11, 17]])
def test_the_bags_and_the_reservation_together_take_the_same_disk_whoever_the_patients_are(patients, tmp_path):
    model, capacity = bag_head(), Capacity(exams=128, views=128)
    reservation = Reservation([model.input], capacity, tmp_path)
    reservation.shrink_by(len(patients) / 128)
    assert os.fstat(reservation._file.fileno()).st_size == 0
    written = model.input.bytes_on_disk(cohort_of(model, patients).inputs)
    reservation.hold_disk_left_by(written)
    assert written == 2 * model.features * sum(1 + 7 * patient % 40 for patient in patients)
    assert written + os.fstat(reservation._file.fileno()).st_size == 2 * model.features * 128


def test_only_a_network_on_bags_may_ask_for_regions():
    with pytest.raises(UserError, match="only for a network on bags"):
        CNN.checked(CNN.model_dump() | {"per": "volume", "regions": 4}, "The model")
