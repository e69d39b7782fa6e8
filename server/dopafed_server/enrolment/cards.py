"""Which cards the hospitals say that they hold, and what the missing ones cost a study."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from dopafed_common.schema import Document, Name, unset
from dopafed_common.study.guarantee import noise_factor
from dopafed_server.enrolment.home import ServerHome


class MissingCards(Document):
    """The cards that a study's hospitals lack."""

    missing: dict[Name, list[Name]]
    """For each hospital that lacks cards, the hospitals whose cards it lacks."""
    unknown: Annotated[list[Name], Field(exclude_if=unset)] = Field(default=[])
    """The hospitals that have not told this server. They are taken to have every card."""
    noise_factor: float
    """The standard deviation of the noise in a sum of all hospitals, as a multiple of that with every card."""
    without_any: float
    """The same, if no hospital had any card."""

    def in_words(self) -> list[str]:
        """Return lines that tell the researcher what is missing and what it costs."""
        lines = [f"{name} has no card for {', '.join(others)}." for name, others in self.missing.items()]
        if self.noise_factor > 1:
            lines.append(
                f"The missing cards make the noise {self.noise_factor:.2f} times as large. The hospitals exchange them "
                "directly, with `dopafed node card` and `dopafed node trust`."
            )
        elif lines:
            lines.append("With so few hospitals, the missing cards cost nothing.")
        if self.unknown and self.without_any > 1:
            lines.append(
                f"It is not known yet which cards {', '.join(self.unknown)} will hold. If no hospital has any, the "
                f"noise is {self.without_any:.2f} times as large as with all of them."
            )
        return lines


def missing_cards(home: ServerHome | None, hospitals: Sequence[str], colluders: int) -> MissingCards:
    """Find the cards that these hospitals lack of each other. One that has not joined counts as unknown."""
    identities = home.identities() if home else {}
    keys, missing = {name: identities[name] for name in hospitals if name in identities}, {}
    for name in keys:
        note = home and home.note_of(name)
        if note:
            missing[name] = [other for other, key in keys.items() if other != name and not note.has(key)]
    return MissingCards(
        missing={name: others for name, others in missing.items() if others},
        unknown=[name for name in hospitals if name not in missing],
        noise_factor=noise_factor([len(hospitals) - len(missing.get(name, ())) for name in hospitals], colluders),
        without_any=noise_factor([1] * len(hospitals), colluders),
    )
