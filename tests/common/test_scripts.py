"""Typed text in scripts that need joiners and direction marks."""

import pytest

from dopafed_common.data.text import class_key
from dopafed_common.display import harmless
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import Plan
from lone_node import LoneNode, write_table

pytestmark = pytest.mark.quick

PERSIAN, HEBREW = "تشخیص بیماری\u200cهای ریه", "מחקר \u200eCT\u200f (2026)"  # noqa: RUF001
ORDINARY = [PERSIAN, HEBREW, "رقم \u061c12-34", "ශ්\u200dරී ලංකා", "โรค\u200bปอด", "അവന്\u200d", "東京\u3000大学"]


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_kept_and_printed_as_it_is(tmp_path, text):
    (tmp_path / "study.toml").write_text(f'classes = ["{text}", "b"]\nabout.purpose = "{text}"', encoding="utf-8")
    plan = read_plan(tmp_path / "study.toml")
    assert (plan.classes[0], plan.about.purpose, harmless(text)) == (text, " ".join(text.split()), text)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{HEBREW}{mark}x" for mark in "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\x1b\x9b\U000e0041"),
        *("EC \u200f12 \u200f26", "Cha\u200drité", "a\u200bb", "\u200c"),
    ],
)
def test_text_that_could_pass_for_another_is_refused_and_escaped(text):
    with pytest.raises(UserError, match=r"about\.ethics: should be printable text; delete the invisible U\+"):
        Plan.checked({"about": {"ethics": text}}, "The study")
    assert harmless(text).replace("\u200e", "").replace("\u200f", "").isprintable()
    assert harmless(text) != text


def test_marks_that_come_with_pasting_are_dropped():
    about = Plan.checked({"about": {"contact": "\u200e+972 3 1", "purpose": "Früh\u00aderkennung"}}, "It").about
    assert (about.contact, about.purpose) == ("+972 3 1", "Früherkennung")


def test_a_mark_outside_the_quotes_is_named(tmp_path):
    (tmp_path / "study.toml").write_text(f'[about]\npurpose = "{HEBREW}"\u200f\n', encoding="utf-8")
    with pytest.raises(UserError, match=r"line 2.*RIGHT-TO-LEFT MARK"):
        read_plan(tmp_path / "study.toml")


def test_a_mark_makes_no_further_class():
    assert class_key(PERSIAN) == class_key(PERSIAN.replace("\u200c", "") + "\u200f")
    with pytest.raises(UserError, match="more than once"):
        Plan.checked({"classes": [PERSIAN, f"{PERSIAN}\u200f"]}, "The study")


def test_such_text_goes_through_a_review_and_into_the_ledger(tmp_path):
    node, data = LoneNode(tmp_path / "home"), write_table(tmp_path / "data", f"1.png,{PERSIAN}\u200f,p", "2.png,y,q")
    node.add(data)
    node.approve(data, "--note", HEBREW, classes=[PERSIAN, "y"], about__purpose=PERSIAN, about__institution=HEBREW)
    assert node.patients() == ["p", "q"]
    review = node.command("review", node.digest).out
    assert f"Purpose: {PERSIAN}" in review
    assert f"Institution: {HEBREW}" in review
