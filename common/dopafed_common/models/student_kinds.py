"""The table of students. docs/distillation.md says how their defaults were chosen."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StudentKind:
    takes_tokens: bool = False
    """Whether it takes the tokens of the study's backbone, and not pixels."""
    learning_rate: float
    showings: int
    """How many images it is shown in all, if that takes a number of epochs between the next two."""
    fewest_epochs: int
    most_epochs: int

    def epochs(self, images: int) -> int:
        return min(max(round(self.showings / images), self.fewest_epochs), self.most_epochs)


STUDENTS = {
    "patch-gat": StudentKind(takes_tokens=True, learning_rate=1e-3, showings=8_000, fewest_epochs=2, most_epochs=60),
    "gat-lite": StudentKind(learning_rate=1e-2, showings=80_000, fewest_epochs=5, most_epochs=100),
    "gat": StudentKind(learning_rate=1e-2, showings=40_000, fewest_epochs=5, most_epochs=50),
    "cnn": StudentKind(learning_rate=1e-3, showings=80_000, fewest_epochs=5, most_epochs=100),
}


ON_TOKENS, ON_PIXELS = "patch-gat", "gat-lite"
"""The default with a backbone, and without one."""
