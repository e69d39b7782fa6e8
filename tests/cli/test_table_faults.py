"""Tables that a spreadsheet or a person has spoilt, and how their problems are told."""

import datetime
import json

import openpyxl
import pytest

from dopafed_common.data.example_types import EXAM, IMAGES, Scope
from dopafed_common.data.listing import list_examples
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.errors import grouped, listed
from dopafed_common.tasks.table import NamesTask
from lone_node import LoneNode, write_table
from programs import in_process

pytestmark = pytest.mark.quick


def write_workbook(folder, *rows, header="file,label"):
    """Each row is given without its file. A cell may be a value with its number format."""
    (write_table(folder, *([f"{number}.png"] for number in range(len(rows)))) / "labels.csv").unlink()
    book = openpyxl.Workbook()
    book.active.append(header.split(","))
    for number, row in enumerate(rows):
        for column, cell in enumerate([f"{number}.png", *row], 1):
            value, number_format = cell if isinstance(cell, tuple) else (cell, None)
            written = book.active.cell(number + 2, column, value)
            written.number_format = number_format or written.number_format
    book.save(folder / "labels.xlsx")
    return folder


def write_labels(folder, *labels):
    return write_table(folder, *([f"{number}.png", label, f"p{number}"] for number, label in enumerate(labels)))


def numbers(folder, cells, **reading):
    write_workbook(folder, *([cell] for cell in cells))
    return NamesTask(task="regression", measured_in="mL").task.labels.list_examples(
        folder, ReadOptions(**reading), None, IMAGES
    )


@pytest.mark.parametrize(
    ("cells", "decimal", "values"),
    [
        (["1.250", "1.475,5", "1.300 mL", 1.125, 63.5, 980], "comma", [1250, 1475.5, 1300, 1.125, 63.5, 980]),
        (["1.250", "1,475", 1.125], "point", [1.25, 1475, 1.125]),
        ([1.125, 980, "12,5"], None, [1.125, 980, 12.5]),
        (["1.250", "2.5"], None, [1.25, 2.5]),
    ],
)
def test_a_workbooks_text_follows_the_decimal_mark_and_its_numbers_do_not(tmp_path, cells, decimal, values):
    listing = numbers(tmp_path, cells, decimal=decimal)
    assert (listing.problems, [float(record.label) for record in listing.records]) == ([], values)


@pytest.mark.parametrize(
    ("cells", "decimal", "words"),
    [
        (["1.250", "1.475,5"], None, "--decimal comma"),
        (["1.250", "980"], None, "--decimal comma"),
        (["1.250 mL", 980], None, "--decimal comma"),
        (["1.250", 63.5], None, "text among numbers"),
        (["1.250", "63.5"], "comma", "63.5 has a decimal point"),
        (["1,250", "63,5"], "point", "63,5 has a decimal comma"),
    ],
)
def test_a_workbooks_text_that_may_be_thousands_is_a_problem(tmp_path, cells, decimal, words):
    (problem,) = numbers(tmp_path, cells, decimal=decimal).problems
    assert words in problem


def test_a_node_reads_labels_and_offered_columns_by_the_decimal_mark(tmp_path):
    data = write_workbook(
        tmp_path / "data", ["1.250", "p", "2.500"], [1.125, "q", 2.125], header="file,label,patient,g"
    )
    node = LoneNode(tmp_path / "home")
    assert "--decimal comma" in node.add(data, status=2).err
    node.add(data, "--decimal", "comma", "--columns", "g")
    node.approve(
        data,
        task="regression",
        range=[0, 2048],
        classes=["x"],
        columns={"g": [3.0]},
        evaluation__share=1.0,
        evaluation__by="g",
    )
    assert [(file.label / 2**19, file.groups) for file in node.frozen().values()] == [(1250, (1,)), (1.125, (0,))]
    assert "In the column 'g', the value 2.500" in list_examples(data, ReadOptions(columns={"g": "g"})).cautions[0]


MANGLED = [
    *("2,02E+11", "2.02e+11", "1e+05", "2.02E11", "1-Mar", "Mar-45", "01. Mrz"),
    *("#DIV/0!", "#N/A", "#NAME?", "#NV", "#¡VALOR!", "#ЗНАЧ!", "Err:502", "#####"),
    *(12345678901234567890, datetime.date(2026, 3, 1), (202_000_000_000, "0.00E+00")),
]


@pytest.mark.parametrize("cell", MANGLED)
@pytest.mark.parametrize("role", ["patient", "exam"])
def test_a_mangled_id_joins_nothing(tmp_path, role, cell):
    write_workbook(tmp_path, ["a", cell], ["a", cell], ["b", "sound"], header=f"file,label,{role}")
    listing = list_examples(
        tmp_path, ReadOptions(**{} if role == "exam" else {"exam_column": "none"}), scope=Scope(EXAM)
    )
    assert [record.label for record in listing.records] == ["b"]
    assert [problem[:6] for problem in listing.problems] == ["line 2", "line 3"]
    assert all(f"has the {role}" in problem and "spreadsheet" in problem for problem in listing.problems)


def test_ids_that_only_look_odd_are_kept(tmp_path):
    ids = ["#12", "1E5", "3E-12", "MAR-01", "2026-03-01", 202_401_150_001, (202_401_150_002, "0.00E+00"), 10**11]
    write_workbook(tmp_path, *(["#NOF", one, one] for one in ids), header="file,label,patient,exam")
    listing = list_examples(tmp_path, scope=Scope(EXAM))
    assert (listing.problems, len(listing.records)) == ([], len(ids))


def test_a_node_that_learns_from_images_keeps_no_mangled_exam(tmp_path):
    rows = [[f"{n}.png", "x", "p", exam] for n, exam in enumerate(["2,02E+11", "2,02E+11", "unknown", "e"])]
    listing = list_examples(write_table(tmp_path, *rows, header="file,label,patient,exam"))
    assert (listing.problems, [row.exam for row in listing.rows]) == ([], [None, None, None, "e"])
    assert "'2,02E+11'" in listing.cautions[0]


def test_an_exam_that_has_lost_its_zeros_in_one_row_is_named(tmp_path):
    write_workbook(tmp_path, ["a", "007"], ["a", 7], header="file,label,exam")
    assert "'007' and '7' count as two exams" in list_examples(tmp_path, scope=Scope(EXAM)).cautions[0]


@pytest.mark.parametrize(
    ("cell", "words"),
    [("7", "but there is '007'"), ("7.0", "'007'"), ("2E+11", "spreadsheet"), ("#REF!", "error value")],
)
def test_a_mangled_file_name_is_told_with_its_cause(tmp_path, cell, words):
    (problem,) = list_examples(write_table(tmp_path, "007.png,a,p", [cell, "a", "p"])).problems
    assert words in problem


def test_an_error_value_is_no_class(tmp_path):
    (problem,) = list_examples(write_labels(tmp_path, "a", "#DIV/0!")).problems
    assert "has no label" in problem


@pytest.mark.parametrize("cell", ["viral, oedema", "Oedema,Viral", "VIRAL|oedema"])
def test_a_list_of_the_other_labels_is_findings_or_a_problem(tmp_path, cell):
    listing = list_examples(write_labels(tmp_path, "viral", "oedema", cell))
    assert (listing.multi_label, len(listing.records[2].names)) == (True, 2)
    assert "line 4 alone" in listing.ambiguities[0]
    listing = list_examples(tmp_path, multi_label=False)
    assert [record.label for record in listing.records] == ["viral", "oedema"]
    assert f"line 4: {cell!r} is several labels" in listing.problems[0]


@pytest.mark.parametrize(
    "cell", ["viral/oedema", "viral + oedema", "viral & oedema", "viral and oedema", "viral، oedema"]
)
@pytest.mark.parametrize("multi_label", [None, True])
def test_labels_joined_in_another_way_are_a_problem_until_they_are_named(tmp_path, cell, multi_label):
    listing = list_examples(write_labels(tmp_path, "viral", "oedema", cell), multi_label=multi_label)
    assert len(listing.records) == 2
    assert f"--alias '{cell}={cell}'" in listing.problems[0]
    for settled in (
        list_examples(tmp_path, ReadOptions(aliases={cell: cell})),
        list_examples(tmp_path, classes=["viral", "oedema", cell]),
    ):
        assert (settled.problems, settled.cautions, settled.records[2].label) == ([], [], cell)


@pytest.mark.parametrize(
    ("labels", "warns"),
    [
        (["pneumonia", "pneumonia, viral"], True),
        (["viral", "oedema", "viral oedema"], True),
        (["1", "2", "1,2"], True),
        (["63", "5", "63,5", "70,2"], False),
        (["normal", "pneumonia, viral", "3+4", "ER+/PR+"], False),
    ],
)
def test_a_name_with_a_separator_stays_one_class(tmp_path, labels, warns):
    listing = list_examples(write_labels(tmp_path, *labels))
    assert (listing.problems, [record.label for record in listing.records]) == ([], labels)
    assert bool(listing.cautions) == warns


def test_one_missing_flag_is_one_problem_in_every_command(tmp_path):
    data = write_labels(tmp_path / "data", *(f"1,{100 + number}" for number in range(75)), "tall")
    flags = "--task", "regression"
    first, other = json.loads(in_process("data", "check", data, "--json", *flags, status=2).out)["problems"]
    assert all(f"'{number}.png'" in first for number in range(75))
    assert "'tall'" in other
    node = LoneNode(tmp_path / "home")
    checked, added = in_process("data", "check", data, *flags, status=2), node.add(data, *flags, status=2)
    assert "2 problems, in 76 places" in checked.err
    node.add(data)
    approved = node.approve(data, task="regression", range=[0, 2000], classes=["x"])
    assert "(75 images)" in approved.err
    for words in checked.out, added.err, approved.err:
        assert (words.count("--decimal comma"), "74 more like it" in words, "'tall'" in words) == (1, True, True)


def test_problems_are_grouped_by_cause_whatever_their_paths():
    names = ["a.png", "left eye.png", "Ann's scans/IM 1/b.dcm", "IM0004"]
    cut, empty = ([f"/my data/{name} {words}" for name in names] for words in ("is cut short", "has no pixels"))
    assert grouped([*cut, *empty[:3]]) == [
        f"/my data/a.png is cut short (and 3 more like it: {'; '.join(names[1:])})",
        *empty[:3],
    ]
    assert str(listed("Unknown:", [repr(name) for name in "abcde"])).count("\n") == 5
