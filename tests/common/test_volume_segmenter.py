"""The head that segments in three dimensions: its features, its grid, its loss and what the statistics choose."""

import numpy as np
import pytest
import torch
from nibabel import Nifti1Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dopafed_common.data.categories import PRESENT, UNKNOWN
from dopafed_common.data.masks.structures import IGNORED
from dopafed_common.data.records import Exam, Mask
from dopafed_common.errors import UserError
from dopafed_common.inputs import structure_profile
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.points import drawn
from dopafed_common.inputs.reader import InputReader
from dopafed_common.inputs.volumes import upright
from dopafed_common.inputs.voxel_features import Sheets, standardised
from dopafed_common.models.networks import build
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec

NESTED = {"liver": [1, 2], "tumour": 2, "spleen": 3, "ignore": 9}


def spec_of(backbone, mask_values=NESTED, **model):
    model = {"per": "volume", "name": str(backbone), "image_size": 64, **model}
    plan = {"task": "segmentation", "mask_values": mask_values, "hospitals": ["a", "b", "c"], "model": model}
    return model_spec(Plan.checked(plan, "The study"), 0, Machine())


def with_random_weights(spec):
    network = build(spec, len(spec.structures))
    torch.nn.init.normal_(network.linear.weight, generator=torch.Generator().manual_seed(0))
    network.size.fill_(20)
    network.contrast_gains.uniform_(1, 2, generator=torch.Generator().manual_seed(0))
    return network.requires_grad_(False)


def write_scan(path, shape=(22, 20, 9), spacing=(1.5, 1.5, 3), degrees=(0, 0, 0)):
    """A bright bar along the patient's left-right axis, which is the same in the patient however the grid lies."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    places = np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    inside = (np.abs(places - [0, 3, 0]) < [10, 4, 5]).all(axis=-1)
    Nifti1Image((np.random.default_rng(0).normal(0, 10, shape) + 400 * inside).astype(np.int16), affine).to_filename(
        path
    )
    mask = path.with_name(f"mask_{path.name}")
    Nifti1Image(inside.astype(np.uint8), affine).to_filename(mask)
    return Exam(path.name, (path,), (Mask(str(mask)),))


def read(kind, exam):
    return InputReader(kind, Machine()).read([exam])[0]


@pytest.mark.parametrize(("degrees", "channels"), [((0, 0, 0), None), ((20, 10, 30), ["T1", "T2", "FLAIR"])])
def test_a_sample_and_the_whole_volume_give_the_same_logits(tiny_backbone, tmp_path, degrees, channels):
    spec, exam = spec_of(tiny_backbone, channels=channels), write_scan(tmp_path / "a.nii", degrees=degrees)
    if channels:  # The second is missing.
        files = (*exam.files, *write_scan(tmp_path / "b.nii", (30, 30, 12)).files)
        exam = Exam(exam.name, files, exam.masks, (("T1",), ("FLAIR",)), (*channels,))
    network, scan = with_random_weights(spec), read(spec.scored_input, exam)
    sample = torch.from_numpy(read(spec.input, exam))
    grid, voxels, spacing = upright(scan.canvas, scan.pixels)
    slices = torch.arange(grid.shape[0])
    outputs = network._outputs(
        network.linear.weight, torch.tensor(scan.tokens), voxels, standardised(voxels), spacing, slices
    )
    place = sample.split(list(spec.input.columns), dim=1)[4][:-1]
    at_the_points = network.structure_logits(outputs)[*(place * torch.tensor(grid.shape)).long().T]
    assert at_the_points.std() > 0.5
    assert torch.allclose(at_the_points, network(sample[None])[0, :-1], atol=1e-3)


def test_declared_values_say_which_structures_exclude_and_contain_each_other(tiny_backbone):
    outputs = 5 * torch.randn(1000, 3, generator=torch.Generator().manual_seed(0))
    liver, tumour, spleen = build(spec_of(tiny_backbone), 3).structure_logits(outputs).sigmoid().T
    assert (tumour <= liver + 1e-6).all()
    assert (liver + spleen <= 1 + 1e-6).all()
    assert min(liver.max(), tumour.max(), spleen.max(), (liver - tumour).max(), (1 - liver - spleen).max()) > 0.99


@pytest.mark.parametrize(("spacing", "degrees"), [((1, 1, 1), (25, -15, 30)), ((1, 1, 4), (0, 0, 35))])
def test_an_oblique_scan_is_seen_upright_and_its_mask_comes_back_on_its_own_grid(
    tiny_backbone, tmp_path, spacing, degrees
):
    spec = spec_of(tiny_backbone, {"bar": 1})
    scan = read(spec.scored_input, write_scan(tmp_path / "a.nii", (34, 34, 34 // spacing[2]), spacing, degrees))
    grid, voxels, _ = upright(scan.canvas, scan.pixels)
    truth = grid.truth(scan.truth, scan.canvas)
    for bar in (voxels[0].numpy() > 0.5, truth == 1):
        places = np.argwhere(bar) * grid.spacing
        assert np.sqrt(12) * places.std(axis=0)[1:] == pytest.approx([8, 20], abs=1)
    assert truth[0, 0, 0] == IGNORED

    network = build(spec, 1).requires_grad_(False)
    network.size.fill_(10)
    _, *_, bins, _, _ = network.linear.weight[0].split(list(spec.voxel_features.values()))
    bins[:13] = 50 * torch.linspace(-1, 1, 13)  # This head says that whatever is bright is the bar.
    found = network.segment(scan)
    assert 2 * np.sum(found & scan.truth) / (found.sum() + scan.truth.sum()) > 0.88  # The upright voxels are larger.
    bar = ndimage.gaussian_filter(scan.truth.astype(np.float32), 1.5)
    back = grid.as_decoded(grid.voxels(bar[None])[0])
    assert ndimage.center_of_mass(back) == pytest.approx(ndimage.center_of_mass(bar), abs=0.05)


def test_small_slices_share_a_sheet_in_their_true_proportions():
    spacing, volume = torch.tensor([1.0, 1, 2]), torch.arange(1.0, 36)[:, None, None].expand(35, 35, 35)
    sheets = Sheets((35, 35, 35), spacing, 224)
    images = sheets.images(volume[None], torch.arange(sheets.count))
    assert (sheets.count, Sheets((35, 128, 128), spacing, 224).count) == (3, 35)
    numbers, down, across = sheets.places(torch.arange(35), torch.tensor(17), torch.tensor(17))
    assert images[numbers, 0, (224 * down).long(), (224 * across).long()].tolist() == pytest.approx(range(1, 36))
    assert (images[0] > 0).float().mean() == pytest.approx(0.5, abs=0.03)


def test_ignored_voxels_are_never_drawn_and_the_weights_stand_for_the_rest():
    truth = np.zeros((100, 12, 12), np.uint16)
    truth[10:30, 2:6, 2:6], truth[50, 0, 0], truth[:, 9:], truth[80:] = 1, 2, IGNORED, IGNORED
    is_near = np.zeros(truth.shape, bool)
    is_near[:, :7, :7] = True
    at, weights = drawn(truth, 512, is_near)
    shares = [weights[truth[at] == flags].sum() for flags in (1, 2, IGNORED)]
    assert shares == pytest.approx([320 / (80 * 9 * 12), 1 / (80 * 9 * 12), 0], rel=0.01)  # Of 64 slices.


def test_a_structure_that_a_hospital_lacks_adds_nothing_to_the_loss(tiny_backbone, tmp_path):
    spec = spec_of(tiny_backbone)
    sample, objective = torch.from_numpy(read(spec.input, write_scan(tmp_path / "a.nii")))[None], spec.task.objective
    logits = torch.zeros(1, len(sample[0]), 3, requires_grad=True)
    targets = objective.output_targets(np.array([PRESENT, UNKNOWN, PRESENT]), 3)
    objective.loss(logits, torch.tensor(targets)[None], sample, None).backward()
    assert logits.grad.abs().sum(dim=1).bool().tolist() == [[True, False, True]]


@pytest.mark.parametrize(("size", "contrast"), [(6, 0.08), (50, 1.0)])
def test_noisy_sums_tell_the_structures_size_and_contrast(size, contrast):
    random = np.random.default_rng(0)
    vectors = [
        structure_profile.vector_of(mm, mm / 10, [contrast, 0.5]) for mm in size * random.uniform(0.8, 1.25, 200)
    ]
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    found = structure_profile.profile_of(np.sum(vectors, axis=0) + random.normal(0, 3, 8), 3)
    assert [found.size, found.tokens, *found.contrasts] == pytest.approx([size, size / 10, contrast, 0.5], rel=0.2)


def test_a_declared_spacing_fixes_the_radii_and_no_query_can_leave_them(tiny_backbone, tmp_path):
    spec = spec_of(tiny_backbone, spacing=0.05)
    assert (spec.input.radii, spec.settings["spacing"]) == (pytest.approx([0.05, 0.1, 0.2, 0.4, 0.8]), 0.05)
    network, sample = with_random_weights(spec), torch.from_numpy(read(spec.input, write_scan(tmp_path / "a.nii")))
    logits = [network(sample[None]) for first in (-7, 0, 3e38) if network.size.fill_(first) is not None]
    assert torch.equal(logits[0], logits[1])
    assert torch.equal(logits[2], logits[1])


def test_no_failure_on_one_volume_is_more_than_its_own_problem(tiny_backbone, tmp_path, monkeypatch):
    spec, skipped = spec_of(tiny_backbone), []
    with pytest.raises(UserError, match="points: should be at least 48"):
        spec.checked(spec.model_dump() | {"points": 47}, "The model")
    monkeypatch.setattr("dopafed_common.inputs.volumes.upright", lambda *_: torch.zeros(2**50))
    exam = write_scan(tmp_path / "a.nii")
    InputReader(spec.input, Machine()).read([exam], skip=lambda _, error: skipped.append(str(error)))
    assert ["can't allocate memory" in words for words in skipped] == [True]
