"""A model that gives a warning in place of an answer for inputs unlike those that it learned from."""

import csv
import dataclasses
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from dicoms import write_dicom
from dopafed import UserError, calibrate, load_model
from dopafed.simulation.demo import write_cells
from dopafed_client.contributions.contribution import Example, Patient
from dopafed_client.contributions.counts import statistics
from dopafed_client.node.join import join
from dopafed_common.data.acquisition import Acquisition
from dopafed_common.data.examples import Series
from dopafed_common.inference.export import _notes, _Whole
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.field_of_view import on_circle
from dopafed_common.inputs.fixed_features import unit
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.description import Domain, read_model
from dopafed_common.reports.folder import MODEL, read_result
from dopafed_common.stages.table import STATISTICS
from dopafed_common.study.describe import describe
from dopafed_common.study.plan import Plan
from dopafed_server.planning import domain as rules
from dopafed_server.planning.proposal import propose
from finished import write_finished
from hand_made import CNN, head
from local_site import exchange_cards
from programs import in_process
from scans import phantom, write_nifti, write_series

pytestmark = pytest.mark.usefixtures("seeded_noise")


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(in_process("predict", *arguments).out)))


def saved(path, pixels):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)
    return path


def screenshot(path):
    pixels = np.full((120, 160, 3), 250)
    pixels[:12], pixels[24::8, 10:150] = (40, 80, 160), 20
    return saved(path, pixels)


def finished(site, **settings):
    job = site.job(training__rounds=1, training__sampling_rate=1.0, privacy__epsilon=9.0, **settings)
    site.approve(job.study)
    for name in site.nodes:
        site.connect(name)
    site.run(job)
    return job


def test_a_model_without_a_domain_warns_only_of_blank_images(tmp_path):
    run, random = write_finished(tmp_path / "run"), np.random.default_rng(0)
    blanks = [
        saved(tmp_path / "black.png", np.zeros((50, 60))),
        saved(tmp_path / "red.png", np.full((50, 60, 3), (200, 0, 0))),
        saved(tmp_path / "unexposed.png", random.integers(6, size=(400, 400))),
    ]
    faint = saved(tmp_path / "faint.png", np.indices((50, 60))[0] // 8)
    done = in_process("predict", run, *blanks, faint, screenshot(tmp_path / "screen.png"))
    _, *rows = csv.reader(io.StringIO(done.out))
    assert [row[1:] for row in rows[:3]] == [["", "", "", "", "The image is blank."]] * 3
    assert [(all(row[:-1]), row[-1]) for row in rows[3:]] == [(True, "")] * 2
    assert "does not know what its images look like" in done.err
    assert read_model(run / MODEL)[0].format == 5


def test_a_study_s_model_refuses_other_images_wherever_it_is_copied(site, cells, few_cells, tmp_path, caplog):
    site.enrol("abc", few_cells)
    run = (job := finished(site, data__test=str(cells), model__image_size=16)).folder
    assert (site.nodes["a"].run_folder(job.study) / MODEL).read_bytes() == (run / MODEL).read_bytes()
    assert (read_model(run / MODEL)[0].format, job.study.terms.format) == (5, 6)
    assert "the mean histograms" in "".join(describe(job.study.terms))
    new = write_cells(tmp_path / "new", 100, 1, seed=9) / "images"
    assert sum(bool(row["label"]) and not row["warning"] for row in predicted(run, new)) >= 97

    noise = saved(tmp_path / "noise.png", np.random.default_rng(0).integers(256, size=(32, 32, 3)))
    others = screenshot(tmp_path / "screen.png"), noise
    calibrate(run, tmp_path / "calibrated", of=site.classes[0], threshold=0.9)
    for row in predicted(run, *others) + predicted(tmp_path / "calibrated", *others):
        assert [row[key] for key in ("label", *site.classes)] == ["", "", ""]
        assert "unlike those that the model learned from" in row["warning"]
    assert all(row["label"] and row["warning"] for row in predicted(run, *others, "--always-answer"))

    model = load_model(run)
    assert list(map(bool, model.warnings([noise, min(new.iterdir())]))) == [True, False]
    assert model.predict([noise]).shape == (1, 2)
    assert "Do not rely on the answer" in caplog.text
    notes = _notes(_Whole(model), read_result(run))
    assert "warnings([PATH])" in notes["warning"]
    assert notes["domain"]["appearance"]["source"] == "private sums"
    assert "the study's noisy sums" in notes["domain"]["words"]


def test_the_sums_tell_the_field_of_view_and_a_whole_head_gets_no_mask(site, tiny_backbone, tmp_path):
    data, rows = tmp_path / "data", ["file,mask,patient"]
    for number in range(30):
        crop = phantom(number, (2, 50 + number % 10, 8))
        write_nifti(data / f"{number}.nii", crop)
        write_nifti(data / "masks" / f"{number}.nii", np.uint8(crop > 0))
        rows.append(f"{number}.nii,masks/{number}.nii,p{number}")
    (data / "labels.csv").write_text("\n".join(rows))
    site.classes = ["lesion"]
    for name in "abc":
        site.nodes[name] = join(site.folder / name, site.server.invite(name, site.folder))
        flags = "--task", "segmentation", "--per", "volume", "--epsilon-cap", 10, "--home", site.folder / name
        in_process("node", "add", "data", data, *flags)
    exchange_cards(site.nodes.values())
    settings = {"task": "segmentation", "model__per": "volume", "model__image_size": 16}
    settings["model__name"] = str(tiny_backbone)
    assert not site.study(**settings, field_of_view=[30, 60]).terms.measures_field_of_view
    job = finished(site, **settings)
    terms = job.study.terms
    assert (terms.format, "the mean token and the mean field of view" in "".join(describe(terms))) == (6, True)
    assert load_model(job.folder).domain.appearance.source == "private sums"

    write_series(tmp_path / "head", phantom(0, (2, 300, 8)))
    answers = predicted(job.folder, tmp_path / "head", data / "0.nii", "--out", tmp_path / "masks")
    crop, whole = sorted(answers, key=lambda row: row["file"])
    assert (bool(crop["mask"]), crop["warning"]) == (True, "")
    assert whole["warning"].startswith("The field of view is 240 mm")
    assert [whole[key] for key in ("label", "lesion", "mask")] == ["", "", ""]
    assert [path.name for path in (tmp_path / "masks").iterdir()] == ["0_mask.nii.gz"]

    vector_of = statistics(terms, Machine())(b"")
    points = 1e6 * torch.rand(terms.model.input.example_shape)
    for lengths in ([1e-9], [50], [1e9], [20, 900]):
        examples = [Example([points, torch.tensor(on_circle(length))], torch.tensor(0)) for length in lengths]
        assert np.linalg.norm(vector_of(Patient("", len(lengths), iter(examples)))) <= 1 + 1e-9


def test_a_patient_s_histograms_fill_the_bound_and_a_study_without_them_keeps_its_stage():
    plan = Plan().changed({"classes": ["a", "b"], "hospitals": list("abc")})
    terms = propose(plan, {name: name * 64 for name in "abc"}, CNN, None).terms
    vector_of, shape = statistics(terms, Machine())(b""), CNN.input.shape
    for pixels in (torch.zeros(shape), torch.ones(shape), torch.rand(shape)):
        vector = vector_of(Patient("", 1, iter([Example([pixels], torch.tensor(1))])))
        assert (len(vector), np.linalg.norm(vector)) == (terms.stage("statistics").dimension, pytest.approx(1))

    older = dataclasses.replace(terms.design, measures_appearance=False)
    assert (STATISTICS.dimension(older), STATISTICS.scales(older)) == (2, {"counts": 1})
    assert STATISTICS.recipe(older, plan.stage_settings).share == 0.01
    assert STATISTICS.scales(dataclasses.replace(older, model=head())) == {"counts": 1 / 3, "features": 2 / 3}


@pytest.mark.parametrize(
    ("lengths", "inside", "outside"),
    [
        (np.linspace(40, 60, 200), (30, 80), (12, 240)),
        (np.geomspace(100, 900, 2000), (100, 900), (20,)),
        (np.full(2000, 3.0), (3,), (100,)),
        (np.full(20, 50.0), (5, 5000), ()),
    ],
)
def test_a_field_of_view_from_noisy_sums_widens_with_the_spread_and_the_noise(lengths, inside, outside):
    random, noise = np.random.default_rng(0), 20.0
    for _ in range(20):
        total = sum(map(on_circle, lengths)) + random.normal(0, noise, 2)
        noisy = rules.NoisyMean(total, noise, max(len(lengths) + random.normal(0, noise), noise), noise)
        domain = Domain(field_of_view=rules.field_of_view_of(noisy))
        warned = [bool(domain.acquisition_warning(Acquisition(frozenset(), (one,)))) for one in inside + outside]
        assert warned == [False] * len(inside) + [True] * len(outside)


def test_headers_or_the_study_give_the_modality_and_the_field_of_view(tmp_path):
    def xray(name, modality="CR", spacing=40):
        return write_dicom(
            tmp_path / name, 200 * np.eye(8, dtype=np.uint8), Modality=modality, PixelSpacing=[spacing] * 2
        )

    model, own = load_model(write_finished(tmp_path / "run")), [xray(f"{n}.dcm") for n in range(9)]
    model.domain = rules.acquisition_domain(CNN, None, own)
    model = Classifier(model.spec, model.classes, model.encoded())
    assert model.warnings([xray("dx", "DX"), xray("other", "OT"), screenshot(tmp_path / "screen.png")]) == [""] * 3
    assert model.warnings([xray("ct", "CT"), xray("tooth", spacing=4)]) == [
        "The modality is 'CT', and the model is for CR.",
        "The field of view is 32 mm, and the model is for 140 to 710 mm.",
    ]
    declared = CNN.model_copy(update={"series": Series(modality="mr | pt")})
    assert rules.acquisition_domain(declared, [1.0, 2.0], own) == Domain(modalities=["MR", "PT"], field_of_view=[1, 2])
    with pytest.raises(UserError, match="field_of_view: should be the smallest and then the largest"):
        Plan.checked({"field_of_view": [80, 30]}, "The study")


@pytest.fixture
def features():
    """Unit vectors of two kinds of image. Each lies about 0.12 from its own mean, and 0.55 from the other's."""
    random = np.random.default_rng(0)
    common, first, second = unit(random.normal(size=(3, 400)))
    own, others = (unit(unit(common + one) + random.normal(0, 0.027, (3000, 400))) for one in (first, second))
    spec = head(400)
    spec = spec.model_copy(update={"backbone": spec.backbone.model_copy(update={"name": DEFAULT_BACKBONE})})

    def noisy(patients):
        total = own[:patients].sum(axis=0) + random.normal(0, 5, 400)
        return rules.NoisyMean(total, 5, patients + random.normal(0, 20), 20)

    return SimpleNamespace(own=own, others=others, spec=spec, noisy=noisy)


@pytest.mark.parametrize(
    ("public", "test", "patients", "source"),
    [
        (50, 50, 0, "public images"),
        (50, 0, 0, "public images"),
        (0, 50, 2000, "private sums"),
        (0, 50, 100, "private sums"),
        (0, 0, 2000, "private sums"),
        (0, 0, 200, "private sums"),
    ],
)
def test_the_centre_is_from_public_images_or_from_the_sums(features, public, test, patients, source):
    descriptors = rules.Descriptors(features.own[:public], features.own[100 : 100 + test])
    domain = Domain(appearance=rules.appearance_of(features.spec, descriptors, patients and features.noisy(patients)))
    assert domain.appearance.source == source
    assert domain.appearance.max_distance == float(f"{domain.appearance.max_distance:.2g}")
    assert np.mean([bool(domain.appearance_warning(one)) for one in features.own[-300:]]) <= 0.03
    assert np.mean([bool(domain.appearance_warning(one)) for one in features.others[:300]]) >= 0.9


def test_the_test_images_never_give_the_centre_or_move_it(features):
    tested, noisy = rules.Descriptors(test=features.others[:50]), features.noisy(200)
    assert rules.appearance_of(features.spec, tested, None) is None
    assert rules.appearance_of(features.spec, tested, features.noisy(10)) is None
    earlier = rules.appearance_of(features.spec, rules.Descriptors(), noisy)
    assert rules.appearance_of(features.spec, tested, noisy).centre == earlier.centre

    continued = rules.appearance_of(features.spec, tested, None, earlier)
    assert continued.centre == earlier.centre
    assert not any(map(Domain(appearance=continued).appearance_warning, tested.test))
    assert rules.appearance_of(features.spec, rules.Descriptors(), None, earlier) == earlier


def test_noise_alone_gives_no_centre_even_in_few_dimensions():
    for total in np.random.default_rng(0).normal(0, 8, (1000, 38)):
        assert rules.appearance_of(CNN, rules.Descriptors(), rules.NoisyMean(total, 8, 20, 20)) is None
