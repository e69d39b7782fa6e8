"""A volume's regions, the bags that hold them, and showing where a model looked."""

import csv
import io
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import dopafed as api
from dopafed.web.answers import reply_to
from dopafed_common.data.example_types import VOLUME
from dopafed_common.data.instances import Cut, Files
from dopafed_common.data.region_measures import CONTRASTS, REGION_FEATURES, measured
from dopafed_common.data.regions import find_regions
from dopafed_common.data.sources import as_strip
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import BagHeadSpec
from dopafed_common.reports.weight_maps import weight_figures
from dopafed_common.study.plan import Plan
from finished import write_finished
from programs import in_process
from scans import SPACING, write_nifti, write_series

LENGTHS, CENTRE = (60.0, 64.0, 72.0), (31.0, 21.0, 47.0)


def tissue(spacing=(1, 1, 1), contrast=0.0, diameter=10, has_vessel=True):
    """Return noise with a ball at CENTRE, and elsewhere a vessel that is as wide and far brighter."""
    shape = np.round(np.divide(LENGTHS, spacing)).astype(int)
    z, y, x = np.ix_(*[(np.arange(count) + 0.5) * length / count for count, length in zip(shape, LENGTHS, strict=True)])
    distances = np.sqrt((z - CENTRE[0]) ** 2 + (y - CENTRE[1]) ** 2 + (x - CENTRE[2]) ** 2)
    voxels = 0.4 + contrast * (distances < diameter / 2) + np.random.default_rng(0).normal(0, 0.01, shape)
    return np.float32(voxels + 0.5 * has_vessel * (np.hypot(y - 45, x - 20) < diameter / 2))


@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 0.8, 0.8)])
@pytest.mark.parametrize(("contrast", "diameter"), [(0.1, 8), (-0.1, 10), (0.3, 24)])
def test_a_ball_is_found_before_a_brighter_vessel_and_measured_in_millimetres(spacing, contrast, diameter):
    voxels = tissue(spacing, contrast, diameter)
    first = next(one for one in find_regions([voxels], LENGTHS, 4) if one.strength * contrast > 0)
    assert np.linalg.norm(first.centre - CENTRE) < diameter / 2
    assert measured(first, [voxels], LENGTHS)[1] == pytest.approx(diameter, rel=0.25)


def test_every_channel_is_searched_and_the_gauge_says_which_has_the_lesion():
    channels = [np.zeros_like(tissue()), tissue(), tissue(contrast=0.3)]
    (region,) = find_regions(channels, LENGTHS, 1)
    assert region.channel == 2
    assert measured(region, channels, LENGTHS)[0][CONTRASTS][:4] == pytest.approx([0.5, 0.5, 0.65, 0.5], abs=0.02)


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((2, 2, 2), (2, 2, 2)), ((2, 9, 9), (1e6, 1, 1)), ((9, 9, 9), (1e-9, 50, 50)), ((9, 9, 9), (1e9, 1e9, 1e9))],
)
def test_any_geometry_gives_finite_measures(shape, lengths):
    voxels = np.random.default_rng(0).random(shape, np.float32)
    regions = find_regions([voxels], lengths, 12)
    assert len(regions) <= 12
    assert all(np.isfinite(measured(one, [voxels], lengths)[0]).all() for one in regions)


def scan(has_lesion=True):
    voxels = 1000 * tissue(SPACING, 0.3 * has_lesion)
    return voxels.astype(np.int16)


@pytest.mark.parametrize("codes", ["LPS", "RAS", "SLA"])
def test_a_region_is_named_by_the_scanners_coordinates_and_the_means_stay_as_they_are(tmp_path, codes):
    files = Files(write_nifti(tmp_path / "a.nii", scan(), codes))
    plain, instances = (VOLUME.with_cut(Cut(regions=count)).instances(files, None, 32) for count in (0, 5))
    assert len(instances) == 8
    assert all(np.array_equal(one.pixels, other.pixels) for one, other in zip(plain, instances[:3], strict=True))
    found = re.fullmatch(
        r"a.nii: bright region of about (\d+) mm on .*, at L (\d+), P (\d+), S (\d+) mm", instances[3].name
    )
    assert list(map(int, found.groups())) == pytest.approx(
        [10, *np.subtract(CENTRE, np.divide(SPACING, 2))[::-1]], abs=2.5
    )


def bag_head(backbone):
    return BagHeadSpec(
        backbone=find_backbone(str(backbone)).pin,
        features=48 + REGION_FEATURES,
        components=0,
        bias=0.1,
        image_size=32,
        per="volume",
        regions=6,
        max_instances=256,
        sharpness=1.0,
    )


def test_a_bag_is_the_same_from_the_cache_and_from_a_strip_and_a_blank_volume_has_one_too(tiny_backbone, tmp_path):
    kind, path = bag_head(tiny_backbone).input, write_nifti(tmp_path / "a.nii", scan())
    (tmp_path / "strip.png").write_bytes(as_strip(list(kind.export_images(Files(path)))))
    blank = write_nifti(tmp_path / "blank.nii", np.zeros((8, 8, 8), np.int16))
    reader = InputReader(kind, Machine(tmp_path / "cache"))
    first, again, sent, empty = reader.read([path, path, tmp_path / "strip.png", blank])
    assert np.array_equal(first, again)
    assert np.abs(first - sent).max() < 0.02
    assert first[:, 48:].any(axis=1).tolist() == [False] * 3 + [True] * 6
    assert np.linalg.norm(first.astype(float), axis=1).max() < 1.415
    assert empty.shape == first.shape
    assert not empty[:, 48:].any()
    fewer = replace(kind, per=kind.per.with_cut(replace(kind.per.cut, regions=2)))
    assert np.array_equal(InputReader(fewer, Machine()).read([path])[0], first[:5])


@pytest.mark.parametrize(
    ("changes", "regions"),
    [
        ({}, VOLUME.regions),
        ({"model.pooling": "mean"}, 0),
        ({"model.name": "cnn"}, 0),
        ({"distillation.student": "gat-lite"}, 0),
        ({"distillation.teacher": "cnn"}, 0),
    ],
)
def test_only_networks_on_bags_get_regions(changes, regions):
    assert Plan().changed({"model.per": "volume", **changes}).regions == regions


def test_predict_serve_the_report_and_an_export_agree_on_the_region_that_decides(tiny_backbone, tmp_path):
    run, paths = write_finished(tmp_path / "run", bag_head(tiny_backbone)), write_series(tmp_path / "lump", scan())
    model, path = api.load_model(run), write_nifti(tmp_path / "a.nii", scan())
    bag = model.reader.read_one(Files(path))
    model.network.direction.zero_()
    model.network.set_progress(1)
    model.network.linear.weight.data.zero_()[1, 48:-1] = 20 * torch.from_numpy(bag[3, 48:])
    (run / "model.safetensors").write_bytes(model.encoded())

    printed = in_process("predict", run, tmp_path / "lump", "--out", tmp_path / "maps").out
    (row,) = csv.DictReader(io.StringIO(printed))
    assert list(row)[-3:] == ["most_important", "heat_map", "warning"]
    assert row["label"] == model.classes[1]
    named = re.match(r"lump: bright region of about \d+ mm on axial slice \d+ \((.*)\) of", row["most_important"])[1]
    assert abs([one.name for one in paths].index(named) + 0.5 - CENTRE[0] / SPACING[0]) < 1.5
    red, _, blue = np.asarray(Image.open(row["heat_map"]), int)[:256, :256].transpose(2, 0, 1)
    ring = (np.argwhere(red - blue > 100).mean(axis=0) - 127.5) * LENGTHS[2] / 256
    assert ring == pytest.approx(np.subtract(CENTRE, np.divide(LENGTHS, 2))[1:], abs=2.5)

    reply = reply_to(model, Files(path), with_frames=True)
    assert reply.frames[reply.first].name == reply.answer["most_important"]
    assert reply.heat_map.startswith(b"\x89PNG")
    figures = weight_figures(model, [path, tmp_path / "gone.nii"], model.reader.read([path, path]))
    assert [figure.label for figure in figures.images] == [model.classes[1]]
    in_process("export", run)
    (theirs,) = onnxruntime.InferenceSession(run / "model.onnx").run(None, {"pixels": model.pictures(path)})
    assert theirs == pytest.approx(model.predict([path]), abs=1e-4)
