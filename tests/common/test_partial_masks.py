"""Masks that leave pixels undecided, that lack a structure, or whose values the dataset has named."""

import io

import numpy as np
import pytest
from PIL import Image

from dopafed_common.data.categories import PRESENT, UNKNOWN
from dopafed_common.data.example_types import IMAGE
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.canvas import Canvas, canvas_of, masked_source
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import IGNORED, Structures
from dopafed_common.data.masks.writing import write_mask
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import Exam, Mask, Record
from dopafed_common.errors import UserError
from dopafed_common.tasks.segmentation import SegmentationLabels
from dopafed_common.tasks.segmentation.metrics import DiceLayout, SegmentationMetrics, agreement

BOTH, NESTED = ["liver", "tumour"], {"liver": [1, 2], "tumour": [2]}
KNOWN, NO_TUMOUR = (PRESENT, PRESENT), (PRESENT, UNKNOWN)


def save(path, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8([row] * 4)).save(path)
    return path


def example(folder, masks, labels=None, **aliases):
    image = save(folder / "7.png", [10, 20, 30, 40])
    declared = tuple((name, tuple(np.ravel(values).tolist())) for name, values in (labels or {}).items())
    own = tuple(Mask(str(save(folder / name, row)), labels=declared) for name, row in masks.items())
    record = Record(Exam("7", (image,), own), "outlined")
    return SegmentationLabels(None).with_aliases(record, ReadOptions(aliases=aliases))


def read(record, names, values=None):
    files = Files(record.path)
    canvas = canvas_of(files, masked_source(files, IMAGE))
    return read_masks(record.path.masks, files, canvas, Structures(names, values))[0][0, 0].tolist()


def test_ignored_pixels_come_from_a_value_or_a_file_and_have_no_size(tmp_path):
    record, values = example(tmp_path, {"m.png": [0, 1, 2, 255]}), NESTED | {"ignore": [255]}
    assert read(record, BOTH, values) == [0, 1, 3, IGNORED]
    labels = SegmentationLabels(values)
    assert labels.default_classes == BOTH
    assert labels.problem(BOTH) is None
    assert [size.pixels for size in labels.inspect(record, BOTH, IMAGE)[1].values()] == [8, 4]
    assert Structures(BOTH, values).combinations() == [0, 1, 3]
    assert Structures(BOTH).combinations() is None
    files = {"liver.png": [0, 9, 9, 0], "7_ignore.png": [0, 0, 9, 9]}
    assert read(example(tmp_path, files), ["liver"]) == [0, 1, IGNORED, IGNORED]
    assert "no other meaning" in SegmentationLabels(NESTED | {"ignore": [2]}).problem(BOTH)
    with pytest.raises(ImageError, match="ignore every pixel"):
        read(example(tmp_path, {"m.png": [255] * 4}), BOTH, values)


def test_a_pixel_in_all_of_sixteen_structures_is_not_taken_for_ignored(tmp_path):
    names = [f"part{letter}" for letter in "abcdefghijklmnop"]
    files = {f"{name}.png": [0, 9, 0, 0] for name in names} | {"ignore.png": [9, 0, 0, 0]}
    with pytest.raises(ImageError, match="in all 16 structures"):
        read(example(tmp_path, files), names)
    assert read(example(tmp_path, files | {"parta.png": [0, 0, 9, 0]}), names) == [IGNORED, IGNORED - 1, 1, 0]


def test_the_value_to_ignore_is_never_written(tmp_path):
    files = Files(example(tmp_path, {}).path)
    structures = Structures(["a", "b"], {"a": [1], "b": [2], "ignore": [3]})
    canvas = canvas_of(files, masked_source(files, IMAGE))
    mask = write_mask(structures, files, canvas, np.uint16([[[0, 1, 2, 3]] * 4]))
    assert set(np.unique(Image.open(io.BytesIO(mask.content)))) == {0, 1, 2}


def test_what_a_model_says_of_ignored_pixels_changes_no_score():
    truth, predicted = np.zeros((2, 1, 20, 20), np.uint16)
    truth[:, 2:12, 2:12], predicted[:, 2:12, 2:13] = 1, 1
    truth[:, 8:] = IGNORED
    canvas = Canvas(truth.shape, np.array([0.0, 1.0]), None)
    ((shared, in_all, _, distance),) = agreement(predicted, truth, 1, canvas, True)
    assert (shared, in_all, distance) == (60, 126, 1)
    predicted[:, 8:] ^= 1
    assert agreement(predicted, truth, 1, canvas, True)[0][3] == distance


@pytest.mark.parametrize(
    ("labels", "values", "aliases", "flags", "target", "caution"),
    [
        ({"Liver": 1, "Tumor": 2, "ignore": 3}, NESTED, {}, [0, 1, 3, IGNORED], KNOWN, None),
        ({"liver": [1, 2, 3], "tumour": [2, 3]}, None, {}, [0, 1, 3, 3], KNOWN, None),
        ({"tumour": 1, "liver": 2, "spleen": 3}, NESTED, {}, [0, 3, 1, 0], KNOWN, "mask_values do not"),
        ({"liver": 1, "cancer": 2, "spleen": 3}, NESTED, {}, [0, 1, 3, 0], KNOWN, "'cancer' has the value 2"),
        ({"liver": [1, 2, 3]}, None, {}, [0, 1, 1, 1], NO_TUMOUR, "1 of 1 examples do not delineate tumour"),
        ({"liver": 1, "hcc": [2, 3]}, None, {"HCC": "tumour"}, [0, 1, 2, 2], KNOWN, None),
        ({"liver": 1, "hcc": [2, 3]}, None, {"tumour": "unknown"}, [0, 1, 0, 0], NO_TUMOUR, "do not delineate"),
        ({"liver": [1, 2, 3]}, None, {"tumour": "none"}, [0, 1, 1, 1], KNOWN, "No mask shows tumour"),
    ],
)
def test_a_datasets_labels_name_its_values(tmp_path, labels, values, aliases, flags, target, caution):
    record, task = example(tmp_path, {"m.png": [0, 1, 2, 3]}, labels, **aliases), SegmentationLabels(values)
    assert read(record, BOTH, values) == flags
    assert task.targets([record], BOTH, tmp_path) == [target]
    cautions = " ".join(task.cautions([task.inspect(record, BOTH, IMAGE)[0]], [target], BOTH))
    assert caution in cautions if caution else not cautions


@pytest.mark.parametrize(
    ("labels", "values", "words"),
    [
        ({"liver": 1, "tumuor": [2, 3]}, None, "has no label 'tumour' in its dataset, and the study has no 'tumuor'"),
        ({"tumour": 1, "leber": [2, 3]}, NESTED, "has no label 'liver'"),
        ({"liver": 1, "spleen": 2, "ignore": 3}, NESTED, "value 2 for 'spleen'"),
        ({"liver": 1, "tumour": 2}, NESTED, "has the value 3 .* among the dataset's labels"),
    ],
)
def test_labels_that_may_be_misread_are_refused(tmp_path, labels, values, words):
    record = example(tmp_path, {"m.png": [0, 1, 2, 3]}, labels)
    with pytest.raises(ImageError, match=words):
        read(record, BOTH, values)
    assert SegmentationLabels(values).targets([record], BOTH, tmp_path) == [KNOWN]


def test_a_simulation_takes_its_structures_from_the_labels(tmp_path):
    save(tmp_path / "images" / "1.png", [1, 2, 3, 4])
    save(tmp_path / "masks" / "1.png", [0, 1, 1, 0])
    task = SegmentationLabels(None)
    listing = task.list_examples(tmp_path, AS_FOUND, None)
    assert task.infer(listing.records, listing, AS_FOUND) == {"classes": ["lesion"]}
    record = example(tmp_path, {"m.png": [0] * 4}, {"background": 0, "liver": [1, 2], "hcc": 2, "ignore": 3})
    found = task.infer([record], listing, ReadOptions(aliases={"hcc": "tumour"}))
    assert found == {"classes": BOTH, "mask_values": NESTED | {"ignore": [3]}}
    record = example(tmp_path, {"m.png": [0] * 4}, {f"part {number}": number for number in range(1, 18)})
    with pytest.raises(UserError, match="declares 17 structures"):
        task.infer([record], listing, AS_FOUND)


def test_an_alias_or_a_cell_makes_a_structure_unknown_even_without_a_mask(tmp_path):
    for name in ("1.png", "2.png", "1_mask.png"):
        save(tmp_path / name, [0, 1, 1, 0])
    table, task = tmp_path / "labels.csv", SegmentationLabels(NESTED)

    def listed(text, **aliases):
        table.write_text(text)
        return task.list_examples(tmp_path, ReadOptions(aliases=aliases), BOTH)

    records = listed("file,mask\n1.png,1_mask.png\n2.png,none", Tumor="unknown").records
    assert task.targets(records, BOTH, table) == [NO_TUMOUR] * 2
    header, *rows = task.columns(records, BOTH, table)
    lines = [",".join(cells) for cells in (["file", *header], ["1.png", *rows[0]], ["2.png", *rows[1]])]
    assert task.targets(listed("\n".join(lines)).records, BOTH, table) == [NO_TUMOUR] * 2
    records = listed("file,mask\n1.png,1_mask.png | ignore:tumour\n2.png,none").records
    assert task.targets(records, BOTH, table) == [NO_TUMOUR, KNOWN]
    assert "the study has only liver, tumour" in listed("file,mask\n1.png,1_mask.png|ignore:tumuor").problems[0]


def test_an_unknown_structure_counts_in_no_score():
    outcomes = np.float32([[[5, 10, 1, np.nan], [0, 8, 9, np.nan]], [[0, 0, np.nan, np.nan], [2, 8, 3, np.nan]]])
    scores = SegmentationMetrics().score(outcomes, [NO_TUMOUR, KNOWN], BOTH, "test")
    assert (scores.by_structure["tumour"]["dice"], scores.surface_distance) == (0.5, 2)
    assert scores.dice == pytest.approx(2.5 / 3)
    layout = DiceLayout(2)
    rows = [layout.row(one, np.array(target)) for one, target in zip(outcomes, (NO_TUMOUR, KNOWN), strict=True)]
    lacking, whole, joined = (layout.of_patient(mean) for mean in (*rows, np.mean(rows, axis=0)))
    assert 2**0.5 * np.array([lacking, whole, joined]) == pytest.approx(
        np.array([[1, 0, 0, 0], [1, 0.5, 0, 0.5], [1, 0.5, 0, 0.5]])
    )
    noisy = layout.scores(300 * lacking + 100 * whole, 0.1, BOTH)
    assert (noisy.patients, noisy.by_structure["tumour"]["dice"].value) == pytest.approx((400, 0.5))
    nowhere = layout.scores(300 * lacking, 0.1, BOTH)
    assert (nowhere.dice.value, list(nowhere.by_structure)) == (1, ["liver"])


def test_a_patients_counts_stay_within_their_bound():
    random, layout = np.random.default_rng(0), DiceLayout(3)
    for _ in range(200):
        outcomes, targets = random.integers(0, 3, (2, 3, 4)), random.choice([PRESENT, UNKNOWN], (2, 3))
        mean = np.mean([layout.row(*pair) for pair in zip(outcomes, targets, strict=True)], axis=0)
        assert np.linalg.norm(layout.of_patient(mean)) <= 1 + 1e-12
