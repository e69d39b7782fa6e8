"""The report's account of what happened, which may be less than the study planned."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from dopafed_common.reports.participation import Participation
from dopafed_common.reports.releases import Stretch
from dopafed_common.study import describe
from dopafed_common.study.terms import Terms


@dataclass(frozen=True)
class Timeline:
    hospital: str
    bars: list[tuple[int, int, bool]]
    """Among all the study's rounds: the one before, the length, and whether a release in them is certain."""
    words: str


def stage_facts(terms: Terms, rows: Sequence[Participation]) -> list[tuple[str, str]]:
    facts: list[tuple[str, str]] = []
    for stage in terms.stages:
        counts = {count for row in rows for count in row.count(stage.name)}
        most = max(counts)
        if most:
            words = describe.stage_words(terms, stage.model_copy(update={"rounds": most})).partition(": ")[2]
            words = f"at most {words}" if len(counts) > 1 else words
        else:
            words = "nothing"
        facts.append((stage.name, words if most == stage.rounds else f"{words}. The plan allowed {stage.rounds:,}."))
    return facts


def timeline(terms: Terms, row: Participation) -> Timeline:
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
    return Timeline(row.hospital, bars, ". ".join(parts + ["This is from its own ledger"] * row.is_from_ledger))


def rounds_words(stretches: Sequence[Stretch]) -> str:
    def numbers(stretch: Stretch) -> str:
        return f"{stretch.first} to {stretch.last}" if stretch.length > 1 else str(stretch.first)

    stages = itertools.groupby(stretches, lambda stretch: stretch.stage)
    return "; ".join(f"{stage} {', '.join(map(numbers, group))}" for stage, group in stages)
