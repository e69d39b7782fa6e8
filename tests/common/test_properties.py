"""Whatever people type or save is read as it was meant, or refused in words."""

import csv
import io
import json
import unicodedata
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dopafed import UserError
from dopafed_common.data.categories import targets_of
from dopafed_common.data.listing import list_examples, read_listing
from dopafed_common.data.text import class_key
from dopafed_common.study.file import read_plan, template
from dopafed_common.study.plan import Plan

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)

FILES = ["1", "01", "001", "a b", "a,b", "ö", "1.2.3"]
FINDINGS = ["mass", "ödem", "pleural effusion"]
words = st.text("abÖß 01,;|\"'.-", max_size=6).map(lambda text: f"p{text}".strip())
rows = st.lists(st.tuples(st.sampled_from(FILES), words, words), min_size=1, unique_by=lambda row: row[0])
headers = st.tuples(*map(st.sampled_from, (["file", "Image ID"], ["label", "DIAGNOSIS"], ["patient", "subject_id"])))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("properties")
    (folder / "images").mkdir()
    for name in FILES:
        (folder / "images" / f"{name}.png").touch()
    return folder


@st.composite
def savers(draw):
    """A way to save a table: the order of its columns, a title, and a format."""
    title, seed = draw(st.sampled_from([[], [["Export, 2026"], []]])), draw(st.randoms(use_true_random=False))
    dialect = {
        "delimiter": draw(st.sampled_from(",;\t|")),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n", "\r"])),
    }
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252", "xlsx"]))

    def save(table, path):
        order = seed.sample(range(len(table[0])), len(table[0]))
        lines = title + [[row[place] for place in order] for row in table] + [[""] * len(order)]
        if encoding == "xlsx":
            book = openpyxl.Workbook()
            for line in lines:
                book.active.append(line)
            book.save(path)
        else:
            csv.writer(text := io.StringIO(), **dialect).writerows(lines)
            path.write_bytes(text.getvalue().encode(encoding))
        return path

    return save


@seeded
@given(headers, rows, savers())
def test_a_label_file_reads_back_however_it_is_saved(folder, header, body, save):
    listing = read_listing(save([header, *body], folder / "table"), multi_label=False)
    assert [(record.path.stem, record.label, record.patient) for record in listing.records] == body


@seeded
@given(st.lists(st.tuples(*[st.booleans()] * 3), min_size=1, max_size=len(FILES)), st.booleans(), savers())
def test_findings_read_back_from_either_layout(folder, marks, in_columns, save):
    header, cells = FINDINGS, [[str(int(mark)) for mark in row] for row in marks]
    if not in_columns:
        header = ["label"]
        cells = [["|".join(name for name, mark in zip(FINDINGS, row, strict=True) if mark) or "none"] for row in marks]
    table = [["file", *header], *([name, *row] for name, row in zip(FILES, cells, strict=False))]
    listing = read_listing(save(table, folder / "table"), classes=FINDINGS, multi_label=True)
    assert targets_of(listing.records, FINDINGS, folder) == marks


@seeded
@given(st.lists(st.lists(st.sampled_from([*FILES, "", '"', "a", "train", "\0", "/", "..", "x" * 300]), max_size=5)))
def test_every_row_of_a_damaged_file_is_a_record_or_a_problem(folder, body):
    (folder / "table").write_text("\n".join(["file,label,split", *map(",".join, body)]))
    with suppress(UserError):
        listing = list_examples(folder / "table")
        filled = [row for row in csv.reader(f"{','.join(row)}\n" for row in body) if "".join(row).strip()]
        assert len(listing.records) + len(listing.problems) >= len(filled) >= len(listing.records)


names = st.text(min_size=1, max_size=12).filter(lambda text: text.isprintable() and text == text.strip())


@seeded
@given(st.lists(names, min_size=2, max_size=5, unique_by=class_key), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_classes_come_back_from_the_template(folder, classes, encoding):
    (folder / "study.toml").write_bytes(template("s", classes, ["x", "y", "z"]).replace("\n", "\r\n").encode(encoding))
    assert read_plan(folder / "study.toml").classes == classes


@seeded
@given(names)
def test_a_class_cannot_be_listed_twice_under_two_spellings(name):
    other = unicodedata.normalize("NFD", name)
    assume(other.isprintable() and other == other.strip())
    with pytest.raises(UserError, match="more than once"):
        Plan.checked({"classes": [name, other]}, "The study")


KEYS = [
    *("privacy.epsilon", "privacy.delta", "privacy.colluders", "privacy.min_hospitals", "privacy.unit", "privacy"),
    *("training.clip", "training.rounds", "training.sampling_rate", "evaluation.share", "distillation.share"),
    *("multi_label", "classes", "format", "model.ct_window", "model.name", "data.test", "privacy.Epsilon"),
]
values = st.one_of(
    st.floats(0, 1), st.integers(-1, 5), st.integers(), st.floats(), st.booleans(), st.text(max_size=4), st.just([])
)


@settings(seeded, max_examples=400)
@given(st.dictionaries(st.sampled_from(KEYS), values, min_size=1, max_size=2))
def test_a_study_file_means_just_what_it_says_or_is_refused(folder, said):
    lines = [f"{key} = {v if isinstance(v, float) else json.dumps(v)}" for key, v in said.items()]
    (folder / "study.toml").write_text("\n".join(lines))
    with suppress(UserError):
        plan = read_plan(folder / "study.toml")
        for key in said.keys() - {"data.test", "model.name"}:
            section, _, name = key.rpartition(".")
            kept = getattr(getattr(plan, section) if section else plan, name)
            assert (kept, isinstance(kept, bool)) == (said[key], isinstance(said[key], bool))
        assert 0 < plan.privacy.epsilon < 1e4
        assert plan.privacy.colluders < plan.privacy.quorum
        assert Plan.checked(plan.encoded(), "It") == plan
