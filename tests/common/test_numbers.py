"""Labels that are numbers, and the private scores of a predicted one."""

import numpy as np
import openpyxl
import pytest

from dopafed_common.data.example_types import IMAGES
from dopafed_common.data.listing import require_no_problems
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.tasks.regression.metrics import ErrorLayout, Scale
from dopafed_common.tasks.table import NamesTask, named_task
from lone_node import LoneNode, write_table


def surveyed(folder, *cells, bounds=None, **reading):
    data = write_table(folder, *(f"{place}.png,0" for place in range(len(cells))), header="file,label")
    (data / "labels.csv").write_text("file,label\n" + "".join(f'{n}.png,"{cell}"\n' for n, cell in enumerate(cells)))
    return NamesTask(task="regression", range=bounds and list(bounds), measured_in="mm").task.labels.list_examples(
        data, ReadOptions(**reading), None, IMAGES
    )


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        *((cell, None, 63.5) for cell in ("63.5", "63,5", "63,50", "+63.5", "6.35E+01", "6,35e1", "63.5 mm", "063.5")),
        *((cell, None, 1234.5) for cell in ("1,234.5", "1.234,5", "1 234,5", "1\u202f234,5", "1'234.5", "1234,500")),
        ("−0,125", None, -0.125),
        ("1,234,567", None, 1234567),
        ("1.234", None, 1.234),
        ("1,234", "comma", 1.234),
        ("1,234", "point", 1234),
        ("1.234", "comma", 1234),
    ],
)
def test_a_number_is_read_as_it_is_meant(tmp_path, cell, decimal, value):
    listing = surveyed(tmp_path, cell, decimal=decimal)
    assert (listing.problems, float(listing.records[0].label)) == ([], value)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1,234"], "--decimal comma"),
        (["1.234", "980"], "suggest thousands"),
        (["1.234", "12,5"], "suggest thousands"),
        *(([cell], "not a number") for cell in ("inf", "1e999", ">90", "5 cm", "1_0", "12,34,5", "40%", "10³")),
        (["NaN"], "has no label"),
        (["2001"], "has 2001, which is outside the study's range of 0 to 2000"),
    ],
)
def test_a_doubtful_number_is_named(tmp_path, cells, words):
    (problem,) = surveyed(tmp_path, *cells, bounds=[0, 2000]).problems
    assert words in problem


def test_a_node_skips_a_number_outside_the_range_and_keeps_the_others(tmp_path):
    node, data = LoneNode(tmp_path / "home"), write_table(tmp_path / "data", "1.png,20,p", "2.png,180,q", "3.png,0,r")
    node.add(data, "--task", "regression")
    assert "outside the study's range" in node.approve(data, task="regression", range=[0, 80], classes=["age"]).err
    assert [(file.patient, file.label / 2**30) for file in node.frozen().values()] == [("p", 0.25), ("r", 0)]


@pytest.mark.parametrize("spread", [-1, 0, 1e-9, 0.1, 1e9])
def test_no_example_is_longer_than_the_bound(spread):
    layout, ends = ErrorLayout(Scale(0, 1), 0.3, spread), np.linspace(0, 1, 11)
    assert max(np.linalg.norm(layout.of_example(said, true)) for said in ends for true in ends) <= 1 + 1e-12


def test_the_private_intervals_hold_the_truth():
    random, layout, held = np.random.default_rng(0), ErrorLayout(Scale(100, 50, "years"), 0.52, 0.1), []
    known, unknown = random.normal(0, [[0.08], [0.06]], (2, 20_000))
    rows = np.array(list(map(layout.of_example, 0.5 + known, 0.5 + known + unknown)))
    truth = {"mae": 50 * 0.06 * (2 / np.pi) ** 0.5, "rmse": 50 * 0.06, "r2": 0.64}
    for _ in range(100):
        total = rows[random.integers(len(rows), size=1000)].sum(axis=0) + random.normal(0, 1.5, layout.size)
        scores = layout.scores(total, 1.5, ["age"])
        held.append([(ends := getattr(scores, key).interval)[0] <= value <= ends[1] for key, value in truth.items()])
    assert np.mean(held, axis=0).min() >= 0.9
    assert scores.mae.margin < 0.2 * truth["mae"]
    assert layout.scores(rows[:3].sum(axis=0), 1.5, ["age"]).plainly() is None


def test_a_workbook_s_own_numbers_are_never_thousands(tmp_path):
    (write_table(tmp_path, "1.png,0,p", "2.png,0,q") / "labels.csv").unlink()
    book = openpyxl.Workbook()
    for row in ("file", "label"), ("1.png", 1.125), ("2.png", "3,500"):
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    listing = require_no_problems(
        named_task("regression").labels.list_examples(tmp_path, ReadOptions(decimal="comma"), None)
    )
    assert [float(record.label) for record in listing.records] == [1.125, 3.5]
