"""Two datasets that differ in one patient, taken from files through approval, preparation and release.

The test is a hostile server that also holds the other hospitals' keys. It takes out the noise, and measures the rest.
"""

import csv
import hashlib
import math
import operator
import shutil
from contextlib import closing

import nibabel
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed.simulation.demo import CLASSES, write_cells
from dopafed_client.boundary.release import Agreement, round_context
from dopafed_client.catalogue.reading import with_its_task
from dopafed_client.consent.approval import approve
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.exclusion import exclude
from dopafed_client.home.folder import PATIENT_KEY, NodeHome
from dopafed_client.node.join import init
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.models.students.networks import build_student
from dopafed_common.privacy.integers import GRID, sensitivity
from dopafed_common.stages.table import joined
from dopafed_common.study.plan import Plan
from dopafed_common.wire.messages import PoolPart, Refusal, Refused, Round
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.planning.proposal import propose
from local_site import participant_of
from programs import eventually
from tiny_default import take_as_default

BY_IMAGE, FINDINGS = {"privacy.unit": "image"}, {"multi_label": True}
HEAD, CNN = {"model.name": "hostile", "model.image_size": 32}, {"model.name": "cnn", "model.image_size": 16}
VOTES = {"data.public": "public", "distillation.share": 0.5, "distillation.teachers": 12, "distillation.image_size": 8}
BAGS = {"model.per": "exam", "model.pooling": "softmax", "model.max_instances": 2000}
FEW = 12
CASES = {
    "head": HEAD,
    "head in bfloat16": HEAD | {"bfloat16": True},
    "head by image": HEAD | BY_IMAGE | {"model.layers": "mixed", "training.balance": "weights"},
    "head on components, for findings": HEAD | FINDINGS | {"data.public": "public", "model.components": 4},
    "teachers on features, and patch-gat": HEAD | VOTES,
    "teachers on bags, and bag-gat": HEAD | VOTES | BAGS | {"patients": 30},
    "cnn": CNN,
    "cnn by image, for findings": CNN | BY_IMAGE | FINDINGS,
    "cnn with views": CNN | {"training.augmentations": 2, "patients": FEW},
    "teachers on pixels by image, and gat-lite": CNN | BY_IMAGE | VOTES,
    "cnn teachers": CNN | VOTES | {"distillation.teacher": "cnn", "distillation.teacher_epochs": 2, "patients": 30},
    "squeezenet": {"model.name": "squeezenet", "model.image_size": 32, "patients": FEW},
    "gat teachers": CNN | VOTES | {"distillation.teacher": "gat", "distillation.teacher_epochs": 1, "patients": FEW},
    "blocks": HEAD | {"model.tune": "blocks", "model.blocks": 1, "patients": FEW},
    "whole": HEAD | {"model.tune": "whole", "patients": FEW},
    "lora": HEAD | {"model.tune": "lora", "patients": FEW},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_backbone):
    """Patients' images, public ones, and a ViT that subtracts copies of its units to magnify their last bits."""
    folder = tmp_path_factory.mktemp("neighbours")
    write_cells(folder / "cells", patients=70, images_each=3)
    write_cells(folder / "pool", patients=12, images_each=1, seed=1)
    (folder / "pool" / "images").rename(folder / "public")
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 15}
    vit = transformers.ViTModel(
        transformers.ViTConfig(**sizes, image_size=32, patch_size=8, hidden_act="silu", initializer_range=0.3)
    )
    widen, narrow = [m for m in vit.modules() if isinstance(m, torch.nn.Linear) and 15 in m.weight.shape][:2]
    with torch.no_grad():
        widen.weight[8:], narrow.weight[:, :7] = widen.weight[:7], 2.0**32 * narrow.weight[:, :7]
        narrow.weight[:, 8:] = -narrow.weight[:, :7]
    vit.save_pretrained(folder / "hostile")
    shutil.copy(tiny_backbone / "preprocessor_config.json", folder / "hostile")
    return folder


class Hospital:
    """One node as it is before it has data, of which each dataset gets a copy."""

    def __init__(self, folder, files, settings, key=None):
        self._folder, self._files, self._copies = folder, files, 0
        self.home = init(folder / "home", "a")
        if key:
            (self.home.folder / PATIENT_KEY).write_bytes(key)
        self._others = {name: Ed25519PrivateKey.generate() for name in "bc"}
        plan = {"classes": list(CLASSES), "hospitals": list("abc"), "evaluation.held_out": 0.4}
        plan |= {"training.rounds": 2, "training.sampling_rate": 1.0, "training.clip": 1e-4}
        plan |= {
            key: str(files / value) if value in ("hostile", "public") else value for key, value in settings.items()
        }
        self._images = OwnImages.of(plan := Plan().changed(plan))
        model = model_spec(plan, len(self._images.pool), Machine())
        keys = {name: public_identity(key) for name, key in ({"a": self.home.identity} | self._others).items()}
        self.study = propose(plan, keys, model, self._images.pool_hash, self._images.distillation(plan, model))
        self.home.keep_proposal(self.study)
        self._queries = _queries(self.study.terms)

    def releases(self, rows, excluded=(), header="file,label,patient", task=None):
        """For each stage and query, what a node with these rows of a label file adds to the sum.

        The `excluded` withdraw once the node is prepared.
        """
        self._copies += 1
        folder = shutil.copytree(self._folder / "home", self._folder / str(self._copies))
        with (folder / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        home, study = NodeHome(folder), self.study
        caps = {"epsilon_cap": 100.0, "delta_cap": 0.01, "unit": study.terms.privacy.unit, "colluders": 1}
        offered = ReadOptions(columns={name: name for name in study.terms.model.inputs})
        listing, reading = with_its_task(folder / "labels.csv", offered, task, None, None)
        add_dataset(home, "data", listing, reading=reading, **caps)
        approve(home, study.digest, None)
        others = [Agreement.new(study, *hospital) for hospital in self._others.items()]
        with closing(participant_of(home, Machine(self._folder / "cache"))) as node:
            if pool := self._images.voting_pool:
                part = PoolPart(digest=study.digest, first=0, sizes=list(map(len, pool.part(0))))
                node.take_pool(part.model_dump_json(), b"".join(pool.part(0)))
            roster, totals = [eventually(lambda: _key(node, study)), *(other.own_key for other in others)], {}
            if excluded:
                exclude(home, excluded)
            for (stage, number), query in self._queries.items():
                request = Round(digest=study.digest, stage=stage, number=number, roster=roster)
                total = np.frombuffer(node.answer(request.model_dump_json(), query), "<u8")
                for other in others:
                    other.accept(roster)
                    total = total + other.masker.mask(np.zeros(len(total), np.int64), round_context(request, query))
                totals[stage, number] = total.view(np.int64)
        return totals


def _key(node, study):
    try:
        return node.offer(study.document)
    except Refused as refused:
        if refused.refusal != Refusal.PREPARING:
            raise


def _queries(terms):
    """Round 1 has ordinary weights. In round 2 the classes share a huge row, so that rounding picks the answer."""
    random, queries = np.random.default_rng(0), {}

    def weights(network, magnification):
        values = {name: v.copy() for name, v in safetensors.numpy.load(weights_of(network)).items()}
        for name, value in values.items():
            value += (0.3 if name.startswith(("linear", "projection")) else 0.01) * random.normal(size=value.shape)
        for name in values.keys() & {"linear.weight", "images.linear.weight", "weight"}:
            values[name] += magnification * random.normal(size=values[name].shape[1])
        return safetensors.numpy.save(values)

    torch.manual_seed(0)
    networks = [
        build(terms.model, terms.outputs),
        *([build_student(terms.distillation.student, 2)] if terms.distillation else []),
    ]
    for stage in terms.stages:
        for number, magnification in enumerate((0, 2**22), 1):
            parts = [weights(network, magnification) for network in networks]
            queries[stage.name, number] = {"training": parts[0], "evaluation": joined(parts)}.get(stage.name, b"")
    return queries


def rows_of(files, patients):
    with (files / "cells" / "labels.csv").open() as file:
        return [(files / "cells" / name, *rest) for name, *rest in list(csv.reader(file))[1 : 1 + 3 * patients]]


@pytest.fixture(autouse=True)
def _one_thread():
    """As in a simulation's hospitals. The ViT's rounding then shows on some real images, and not on random ones."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def variances(monkeypatch):
    """Of the noise that each release asked for, and did not get."""
    asked = []

    def no_noise(variance, count, stream):
        asked.append(variance)
        return np.zeros(count, np.int64)

    monkeypatch.setattr("dopafed_client.boundary.release.discrete_gaussian", no_noise)
    return asked


@pytest.mark.parametrize("case", CASES)
def test_one_patient_moves_every_stage_by_at_most_what_its_noise_is_scaled_to(
    case, files, variances, tiny_backbone, tmp_path, monkeypatch
):
    settings = dict(CASES[case])
    if settings.pop("bfloat16", False):
        take_as_default(tiny_backbone, monkeypatch, bfloat16=True)
        settings["model.name"] = str(tiny_backbone)
    rows = rows_of(files, settings.pop("patients", 70))
    hospital = Hospital(tmp_path, files, settings, hashlib.sha256(b"the same split in every run").digest())
    terms, everyone = hospital.study.terms, hospital.releases(rows)
    for (name, _), variance in zip(everyone, variances, strict=True):
        stage = terms.stage(name)
        # It has no cards, so it adds the whole noise.
        assert variance >= (stage.noise_multiplier * (GRID + math.sqrt(stage.dimension))) ** 2

    # The earliest patient who trains and the earliest who is held out go, so everyone after them changes place.
    home = NodeHome(tmp_path / "1")
    with closing(home.ledger()) as ledger:
        frozen = home.file_list(ledger.accounts()[hospital.study.digest].approval)
    owner, gone = operator.attrgetter("patient" if terms.privacy.unit == "patient" else "path"), set()
    for held_out in (False, True):
        first = next(file for file in frozen.files if file.held_out == held_out)
        gone |= {file.path for file in frozen.files if owner(file) == owner(first)}
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    others = hospital.releases([row for row in rows if str(row[0]) not in gone])
    alone = hospital.releases([row for row in rows if str(row[0]) in gone])
    assert_bounded(terms, everyone, others, alone, must_move="distillation.teacher" not in settings)


def assert_bounded(terms, everyone, others, alone, must_move=True):
    for (name, number), total in everyone.items():
        stage, moved = terms.stage(name), total - others[name, number]
        assert np.linalg.norm(moved) <= sensitivity(stage), (name, number)
        if name != "voting":  # Only rounding to the grid is left once the patient's own vector is taken off.
            assert np.abs(moved - alone[name, number]).max() <= 2, (name, number)
        assert number == 2 or moved.any() or not must_move


@pytest.mark.parametrize(
    ("label", "settings"),
    [("label", {}), ("mask", {"task": "segmentation", "classes": None, "mask_values": {"core": 1, "rim": 2}})],
)
def test_the_same_holds_for_regions_and_masks_in_volumes_of_two_channels(label, settings, files, variances, tmp_path):
    random, rows = np.random.default_rng(0), []
    for number in range(10):
        shape = random.integers(10, 16, 3)
        distances = np.linalg.norm(np.indices(shape).T - random.uniform(4, 6, 3), axis=-1).T
        mask = np.uint8(distances < 4) * 2 - (distances < 2)
        scan = np.float32(random.normal(0, 0.2, (*shape, 2)) + mask[..., None])
        for name, voxels in (("scan", scan), ("mask", mask)):
            nibabel.Nifti1Image(voxels, np.diag([1, 1, 2, 1])).to_filename(tmp_path / f"{name}{number}.nii")
        own = tmp_path / f"mask{number}.nii" if label == "mask" else CLASSES[number % 2]
        rows.append((tmp_path / f"scan{number}.nii", own, f"p{number}"))
    settings, header = HEAD | {"model.channels": ["T1", "T2"]} | settings, f"file,{label},patient"
    hospital = Hospital(tmp_path, files, settings, hashlib.sha256(b"the same split in every run").digest())
    everyone = hospital.releases(rows, header=header)
    home = NodeHome(tmp_path / "1")
    with closing(home.ledger()) as ledger:
        frozen = home.file_list(ledger.accounts()[hospital.study.digest].approval)
    gone = {next(file.files[0].path for file in frozen.files if file.held_out == side) for side in (False, True)}
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    others, alone = (
        hospital.releases([row for row in rows if (str(row[0]) in gone) == is_gone], header=header)
        for is_gone in (False, True)
    )
    assert_bounded(hospital.study.terms, everyone, others, alone)


@pytest.mark.parametrize("model", [{"model.per": "row"}, HEAD, CNN], ids=["no images", "head", "cnn"])
def test_the_same_holds_for_survival_with_columns(model, files, variances, tmp_path):
    random, first = np.random.default_rng(0), int("model.per" in model)
    rows = [
        (file, patient, *random.integers([1, 0, 18], [60, 2, 120]), random.choice(["f", "m", ""]))[first:]
        for file, _, patient in rows_of(files, FEW)[:: 1 + 2 * first]
    ]
    header = ",".join(["file", "patient", "months", "event", "age", "sex"][first:])
    settings = {"task": "survival", "classes": ["death"], "spans": [1, 2, 4], "measured_in": "years"}
    settings |= {"model.inputs": {"age": {"range": [18, 100]}, "sex": ["f", "m"]}} | model
    hospital = Hospital(tmp_path, files, settings, hashlib.sha256(b"the same split in every run").digest())
    everyone = hospital.releases(rows, header=header, task="survival")
    home = NodeHome(tmp_path / "1")
    with closing(home.ledger()) as ledger:
        frozen = home.file_list(ledger.accounts()[hospital.study.digest].approval)
    gone = {next(file.patient for file in frozen.files if file.held_out == side) for side in (False, True)}
    others, alone = (
        hospital.releases([row for row in rows if (row[1 - first] in gone) == is_gone], (), header, "survival")
        for is_gone in (False, True)
    )
    assert_bounded(hospital.study.terms, everyone, others, alone)


@pytest.mark.parametrize(
    "case",
    [
        "head by image",
        "teachers on features, and patch-gat",
        "teachers on bags, and bag-gat",
        "teachers on pixels by image, and gat-lite",
        "cnn teachers",
    ],
)
def test_an_excluded_patient_is_in_no_stage_to_the_last_bit(case, files, variances, tmp_path):
    settings = CASES[case] | {"distillation.teachers": 2} if "teachers" in case else dict(CASES[case])
    settings.pop("patients", None)
    rows = rows_of(files, 16)
    hospital = Hospital(tmp_path, files, settings, hashlib.sha256(b"the same split in every run").digest())
    gone = sorted({patient for *_, patient in rows})[:8]
    everyone, after = hospital.releases(rows), hospital.releases(rows, gone)
    never = hospital.releases([row for row in rows if row[2] not in gone])
    for key, total in after.items():
        assert np.array_equal(total, never[key]), key
        assert key[1] == 2 or not np.array_equal(total, everyone[key]) or "distillation.teacher" in settings, key


def test_each_node_has_its_own_split_and_teachers(files, variances, tmp_path):
    settings, rows = CNN | VOTES | {"evaluation.share": 0.0}, rows_of(files, 30)
    first, second = (Hospital(tmp_path / name, files, settings).releases(rows) for name in "ab")
    assert np.array_equal(first["statistics", 1], second["statistics", 1])
    assert np.linalg.norm(first["voting", 1] - second["voting", 1]) > GRID / 100
    first, second = (Hospital(tmp_path / name, files, CNN).releases(rows) for name in "cd")
    assert not np.array_equal(first["training", 1], second["training", 1])
