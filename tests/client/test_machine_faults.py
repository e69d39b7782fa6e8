"""A fault of the machine makes the node wait. A record's problem is skipped, and the operator sees both."""

import errno
import os
from contextlib import closing

import pytest
import torch

from dopafed_client.contributions.gradients import Gradients
from dopafed_client.node.status import status_of
from dopafed_common.errors import RunError
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.wire.messages import Refusal, Refused, Round
from local_site import participant_of
from lone_node import LoneNode, write_patients
from programs import eventually


@pytest.fixture
def data(tmp_path):
    return write_patients(tmp_path / "scans", *"abcdef")


@pytest.fixture
def node(tmp_path, data):
    node = LoneNode(tmp_path / "home")
    node.add(data)
    return node


def answer_to_offer(participant, study):
    def answer():
        try:
            return participant.offer(study.document)
        except Refused as refused:
            return refused.refusal is not Refusal.PREPARING and refused.refusal

    return eventually(answer)


def test_files_that_were_renamed_after_approval_show_in_the_status_and_the_check(node, data):
    node.approve(data)
    study = node.home.proposal(node.digest)
    for number in range(5):
        (data / f"{number}.png").rename(data / f"new-{number}.png")
    with closing(participant_of(node.home)) as participant:
        assert answer_to_offer(participant, study).hospital == "a"
    assert "could not read 5 of its approved examples" in node.command("status", status=1).out
    assert "Studies skip these files" in node.command("check", status=2).out

    (data / "labels.csv").write_text((data / "labels.csv").read_text().replace("\n", "\nnew-", 5))
    node.update(data)
    with closing(participant_of(node.home)) as participant:
        answer_to_offer(participant, study)
    assert status_of(node.home)["healthy"]


@pytest.mark.parametrize("ending", ["3.png", ".png"])
def test_the_node_waits_only_if_the_storage_fails_for_every_file(node, data, monkeypatch, ending):
    node.approve(data)

    def failing(path, *, stat=os.stat, **options):
        if str(path).endswith(ending):
            raise OSError(errno.EIO, "Input/output error")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", failing)
    with closing(participant_of(node.home)) as participant:
        answer = answer_to_offer(participant, node.home.proposal(node.digest))
    assert (answer == Refusal.LOCAL_FAULT) == (ending == ".png")
    node.close()
    assert len(status_of(node.home)["notes"]) == (ending == "3.png")


@pytest.fixture
def ready(site, few_cells):
    """A hospital that is ready for a study whose gradients go patient by patient, and a way to ask it for a round."""
    site.enrol("abc", few_cells)
    site.approve(study := site.study(training__rounds=4, training__sampling_rate=1.0, training__augmentations=2))
    query = weights_of(build(study.terms.model, study.terms.outputs))
    participants = [participant_of(home) for home in site.nodes.values()]
    roster = [answer_to_offer(participant, study) for participant in participants]

    def ask(number):
        header = Round(digest=study.digest, stage="training", number=number, roster=roster).model_dump_json()
        return participants[0].answer(header, query)

    yield participants[0], study, ask
    for participant in participants:
        participant.close()


def out_of_memory(monkeypatch, strikes):
    def gradient(self, query_hash, patient, real=Gradients._gradient):
        if strikes(patient):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, query_hash, patient)

    monkeypatch.setattr(Gradients, "_gradient", gradient)


def test_a_device_without_memory_spends_no_round_and_is_not_ready_until_it_has_some(site, ready, monkeypatch):
    participant, study, ask = ready
    is_full = True
    out_of_memory(monkeypatch, lambda _: is_full)
    with pytest.raises(RunError, match="cannot do the study's work"):
        ask(1)
    assert answer_to_offer(participant, study) == Refusal.LOCAL_FAULT
    is_full = False
    with closing(site.nodes["a"].ledger()) as ledger:
        assert not ledger.accounts()[study.digest].has_begun
    assert answer_to_offer(participant, study).hospital == "a"
    assert ask(1)


def test_a_failure_that_only_patients_cause_stops_no_round_and_shows_in_the_status(site, ready, monkeypatch):
    out_of_memory(monkeypatch, lambda patient: not patient.identity.startswith("blank"))
    assert ready[2](1)
    assert any("vectors could not be computed" in words for words in status_of(site.nodes["a"])["problems"])
