"""Studies and hospitals made by hand, for tests that play the server themselves."""

import secrets
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed_client.boundary.chain import Chain
from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.entries import Approval, Dataset, Trust, TrustedCard
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.preparation import over_patients
from dopafed_client.boundary.release import Agreement, release
from dopafed_client.boundary.vector_sources import PatientSource
from dopafed_client.contributions.table import OF_PATIENTS
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.networks import build
from dopafed_common.models.spec import BagHeadSpec, CnnSpec, HeadSpec
from dopafed_common.privacy.integers import clipped_sum
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.stages.design import Design, PoolPin
from dopafed_common.stages.table import STAGES, stages_of, vote_bound
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Privacy, Study, Terms
from dopafed_common.wire.messages import Round
from dopafed_server.stages.statistics import Statistics
from dopafed_server.student.settings import distillation_terms

CLASSES = ["a", "b", "c"]
CNN = CnnSpec(image_size=8, width=4)


def head(features=20, components=0):
    pin = BackbonePin(name="/unused", revision=None, sha256="0" * 64)
    return HeadSpec(image_size=8, backbone=pin, features=features, components=components, bias=0.2)


def bag_head(features=20, **changes):
    fields = head(features).model_dump(exclude={"kind"}) | {"per": "exam", "max_instances": 256, "sharpness": 1.0}
    return BagHeadSpec.model_validate(fields | changes)


def stage(**changes):
    values = {"rounds": 10, "dimension": 10, "sampling_rate": 1.0, "bound": 0.5, "noise_multiplier": 2.0}
    return Stage(**{"name": "training"} | values | changes)


def make_study(
    hospitals=3,
    model=CNN,
    *,
    colluders=1,
    quorum=3,
    unit="patient",
    epsilon=1000.0,
    pool=False,
    views=None,
    copies=1,
    **changes,
):
    """A study, and its hospitals' identity keys. `changes` apply to both stages."""
    identities = {f"h{number}": Ed25519PrivateKey.generate() for number in range(hospitals)}
    design = Design(model=model, classes=CLASSES, unit=unit, has_pool=pool)
    sizes = {kind.name: kind.dimension(design) for kind in stages_of(design)}
    terms = {
        "name": "test",
        "nonce": secrets.token_hex(32),
        "classes": CLASSES,
        "hospitals": {name: public_identity(key) for name, key in identities.items()},
        "privacy": Privacy(
            epsilon=epsilon,
            delta=1e-5,
            unit=unit,
            colluders=colluders,
            min_hospitals=quorum,
            hospitals_per_patient=copies,
        ),
        "model": model,
        "public_pool": "0" * 64 if pool else None,
        "augmentation": views and {"views": views, "flips": True},
        "stages": [stage(name=name, dimension=size, **changes) for name, size in sizes.items()],
        "optimiser": {
            "learning_rate": None,
            "momentum": 0.9,
            "seed": 0,
            "balance": "weights" if model.balanced else None,
        },
    }
    return Study.read(Terms.checked(terms, "The study").encoded()), identities


def distillation_of(images, model=CNN, **settings):
    plan = Plan.checked({"distillation": settings}, "The plan")
    return distillation_terms(plan, model, PoolPin(images=images, size=1, sha256="0" * 64))


def make_voting_study(images, model=CNN, hospitals=3, *, colluders=1, changes=None, **settings):
    """A study that only distils. `changes` apply to its stage."""
    study, identities = make_study(hospitals, model, colluders=colluders)
    voting = {"name": "voting", "dimension": images * len(CLASSES), "bound": vote_bound(images)}
    terms = dict(study.terms) | {
        "stages": [stage().model_dump() | voting | (changes or {})],
        "distillation": distillation_of(images, model, **settings),
    }
    return Study.read(Terms.checked(terms, "The study").encoded()), identities


def random_cohort(model, sizes, seed=0):
    """Patients with these numbers of images."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.rand((sum(sizes), *model.input.shape), generator=generator)
    labels = torch.randint(len(CLASSES), (sum(sizes),), generator=generator)
    if model.multi_label:
        labels = torch.randint(-1, 2, (sum(sizes), len(CLASSES)), generator=generator)
    ends = np.cumsum(sizes, dtype=int).tolist()
    groups = [list(range(end - size, end)) for end, size in zip(ends, sizes, strict=True)]
    return Cohort(inputs, labels, groups, [f"p{seed}-{end}" for end in ends], [f"{n}.png" for n in range(len(inputs))])


def with_intruder(cohort, value, images, place):
    """The cohort with one more patient, whose inputs are all plus or minus `value` and come before all others."""
    extra = torch.full((images, *cohort.inputs.shape[1:]), value)
    extra[:, 0] *= -1
    groups, identities = [[one + images for one in group] for group in cohort.groups], list(cohort.identities)
    groups.insert(place, list(range(images)))
    identities.insert(place, "intruder")
    labels = torch.cat([torch.ones(images, *cohort.labels.shape[1:]).long(), cohort.labels])
    return Cohort(torch.cat([extra, cohort.inputs]), labels, groups, identities, ["x.png"] * images + cohort.paths)


def random_network(model, seed=0):
    network, generator = build(model, len(CLASSES)), torch.Generator().manual_seed(seed)
    for tensor in network.state_dict().values():
        tensor.normal_(std=0.3, generator=generator)
    return network


def new_ledger(path, epsilon_cap=1e4, delta_cap=1e-3):
    Chain.create(path)
    ledger = Ledger(path)
    ledger.record(
        Dataset(name="data", path="/data", epsilon_cap=epsilon_cap, delta_cap=delta_cap, unit="patient", colluders=1)
    )
    return ledger


def approval_of(study, epsilon=1.0):
    terms = study.terms
    return Approval(
        digest=study.digest,
        study=terms.name,
        dataset="data",
        version=0,
        files="0" * 64,
        epsilon=epsilon,
        privacy=terms.privacy,
        hospitals=len(terms.hospitals),
        stages=terms.stages,
    )


@dataclass
class Hospital:
    agreement: Agreement
    sources: dict
    ledger: Ledger

    def answer(self, roster, number=1, query=b"", stage="training"):
        request = Round(digest=self.agreement.study.digest, stage=stage, number=number, roster=roster)
        return np.frombuffer(
            release(request, query, self.agreement, self.sources, self.ledger, 0, nullcontext), dtype="<u8"
        )


def trust_in(study, names):
    keys = study.terms.hospitals
    return Trust(cards=[TrustedCard(hospital=name, fingerprint=keys[name], source="card") for name in names])


def make_hospitals(folder, study, identities, cohorts=None, trusted=None):
    """Without `cohorts`, they have no patients. Without `trusted`, each has the card of every other."""
    hospitals = []
    for place, (name, identity) in enumerate(identities.items()):
        cohort = cohorts[place] if cohorts else random_cohort(study.terms.model, [])
        ledger = new_ledger(folder / f"{study.digest[:8]}-{name}.sqlite")
        ledger.record(
            trust_in(study, [other for other in (identities if trusted is None else trusted) if other != name])
        )
        ledger.record(approval_of(study))
        sources = {}
        if study.terms.trains:
            sources = {
                "statistics": statistics_for(cohort, study.terms),
                "training": gradients_for(cohort, study.terms, Machine()),
            }
        hospitals.append(Hospital(Agreement.new(study, name, identity), sources, ledger))
    return hospitals


def roster_of(hospitals):
    return [hospital.agreement.own_key for hospital in hospitals]


def summed(replies):
    return np.sum(list(replies), axis=0, dtype=np.uint64)


def run_round(hospitals, number=1, query=b"", stage="training"):
    """The sum that the server would see, in signed grid units."""
    roster = roster_of(hospitals)
    return summed(hospital.answer(roster, number, query, stage) for hospital in hospitals).view(np.int64)


class Constant:
    """A walk that gives these rows, whatever the query."""

    def __init__(self, rows):
        self.rows = rows
        self.size = len(rows)

    def take_query(self, query):
        pass

    def vectors(self, chosen):
        yield self.rows[chosen]


def take_noise_out(monkeypatch):
    monkeypatch.setattr(
        "dopafed_client.boundary.release.discrete_gaussian", lambda _, count, __: np.zeros(count, np.int64)
    )


def gradients_for(cohort, terms, machine):
    return over_patients(terms.stage("training"), [cohort], terms, machine)


def statistics_for(cohort, terms):
    return over_patients(terms.stage("statistics"), [cohort], terms, Machine())


def scores_for(cohort, terms):
    return PatientSource([cohort], OF_PATIENTS["evaluation"](terms, Machine()), terms.design.counts_layout.size)


def clipped(blocks, stage):
    """The clipped sum, by the stage's own neighbour relation."""
    return clipped_sum(blocks, stage, STAGES[stage.name].neighbours)


def server_statistics(terms, state, rounds=1):
    """The server's side of the statistics, which takes it that so many rounds were complete."""
    history = [Span(stage="statistics", first=1, last=rounds, hospitals=list(terms.hospitals), lost=False)]
    return Statistics(terms, terms.stages[0], state, history)
