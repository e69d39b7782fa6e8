"""How long jobs tell the local operator where they are. Progress never goes over the network: it holds counts."""

from collections.abc import Callable

CHECKING = "Checking images"
EMBEDDING = "Embedding"
READING = "Reading images"
ROUNDS = "Rounds"
PUBLIC = "Reading public images"
READING_HELD_OUT = "Reading held-out images"
TEACHERS = "Training teachers"
OWN_MODELS = "Adapting at each hospital"
WAITING = "Waiting, so that the time tells nothing of the patients"
STUDENT = "Training the student"

Progress = Callable[[str, int, int], None]
"""Called with the job's name, the steps done and the steps in all."""


def silent(job: str, done: int, total: int) -> None:
    """Show no progress."""
