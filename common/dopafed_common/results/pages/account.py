"""The report's account of what happened, which may be less than the study planned."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from dopafed_common.results.participation import Participation
from dopafed_common.results.releases import Stretch
from dopafed_common.results.result import Result
from dopafed_common.study.describe import design, stage_words
from dopafed_common.study.terms import Terms

# The subjects in a study's design that are only true once a stage has had a complete round.
_SUBJECTS = {
    "training": ("Model", "Rare classes", "Augmentation"),
    "voting": ("Student", "Teachers", "Public images"),
    "evaluation": ("Evaluation",),
}


@dataclass(frozen=True)
class Attendance:
    hospital: str
    bars: list[tuple[int, int, bool]]
    """Among all the study's rounds: the one before, the length, and whether a release in them is certain."""
    words: str


def design_facts(terms: Terms, result: Result, live: bool) -> list[tuple[str, str]]:
    facts = dict(line.partition(": ")[::2] for line in design(terms))
    for stage in terms.stages:
        if not live and stage.name in _SUBJECTS and not result.has_completed(stage.name):
            first, *others = _SUBJECTS[stage.name]
            facts = {subject: words for subject, words in facts.items() if subject not in others}
            facts[first] = f"none; it was planned, but no round of {stage.name} was completed"
    return list(facts.items())


def stage_facts(terms: Terms, rows: Sequence[Participation]) -> list[tuple[str, str]]:
    facts: list[tuple[str, str]] = []
    for stage in terms.stages:
        counts = {count for row in rows for count in row.count(stage.name)}
        if most := max(counts):
            words = stage_words(terms, stage.model_copy(update={"rounds": most})).partition(": ")[2]
            words = f"at most {words}" if len(counts) > 1 else words
        else:
            words = "nothing"
        facts.append((stage.name, words if most == stage.rounds else f"{words}. The plan allowed {stage.rounds:,}."))
    return facts


def attendance(terms: Terms, row: Participation) -> Attendance:
    *starts, planned = itertools.accumulate((stage.rounds for stage in terms.stages), initial=0)
    before = {stage.name: start for stage, start in zip(terms.stages, starts, strict=True)}
    others = {
        "No usable answer reached the server in": row.unanswered,
        "The server has no record of the answers in": row.unrecorded,
        "It failed, and sent nothing, in": row.failed,
    }
    bars = [
        (before[stretch.stage] + stretch.first - 1, stretch.length, stretches is row.released)
        for stretches in (row.released, *others.values())
        for stretch in stretches
        if stretch.stage in before
    ]
    parts = ["all" if row.count()[0] == planned else rounds_words(row.released) or "none"]
    parts += [f"{opening} {rounds_words(stretches)}" for opening, stretches in others.items() if stretches]
    return Attendance(row.hospital, bars, ". ".join(parts + ["This is from its own ledger"] * row.is_from_ledger))


def rounds_words(stretches: Sequence[Stretch]) -> str:
    def numbers(stretch: Stretch) -> str:
        return f"{stretch.first} to {stretch.last}" if stretch.length > 1 else str(stretch.first)

    stages = itertools.groupby(stretches, lambda stretch: stretch.stage)
    return "; ".join(f"{stage} {', '.join(map(numbers, group))}" for stage, group in stages)
