"""In which rounds a hospital released a sum: as far as the server can know, or as its own ledger records."""

from dataclasses import dataclass, field

from dopafed_common.reports.releases import OwnReleases, Stretch
from dopafed_common.reports.result import Result


@dataclass(frozen=True)
class Participation:
    hospital: str
    released: list[Stretch]
    unanswered: list[Stretch] = field(default_factory=list)
    """No usable answer reached the server. The hospital may still have recorded one, and sent it."""
    unrecorded: list[Stretch] = field(default_factory=list)
    """The server has no record of who answered."""
    failed: list[Stretch] = field(default_factory=list)
    is_from_ledger: bool = False

    def count(self, stage: str | None = None) -> tuple[int, int]:
        """The least and the most sums that it released, in one stage or in all."""
        sure, unsure = (
            sum(stretch.length for stretch in stretches if stage in (None, stretch.stage))
            for stretches in (self.released, self.unanswered + self.unrecorded)
        )
        return sure, sure + unsure

    def count_words(self, stage: str | None = None) -> str:
        least, most = self.count(stage)
        return f"{least:,}" if least == most else f"{least:,} {'or' if most == least + 1 else 'to'} {most:,}"


def participation(result: Result, hospital: str, own: OwnReleases | None = None) -> Participation:
    if own and own.hospital == hospital:
        return Participation(hospital, own.released, failed=own.failed, is_from_ledger=True)
    asked = [span for span in result.history if hospital in span.hospitals]
    return Participation(
        hospital,
        released=Stretch.joined(span for span in asked if not span.lost or hospital in (span.answered or [])),
        unanswered=Stretch.joined(
            span for span in asked if span.answered is not None and hospital not in span.answered
        ),
        unrecorded=Stretch.joined(span for span in asked if span.lost and span.answered is None),
    )
