"""A node is asked several times a second whether it is ready. Its log says once why it is not."""

import logging

log = logging.getLogger(__name__)


class Troubles:
    """Each trouble is logged when it begins, when its cause changes, and when it ends."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}
        """By subject."""

    def report(self, subject: str, words: str, level: int = logging.ERROR, *, traceback: bool = False) -> None:
        if self.current.get(subject) != words:
            self.current[subject] = words
            log.log(level, "%s", words, exc_info=traceback)

    def end(self, subject: str, words: str | None = None) -> None:
        if self.current.pop(subject, None) and words:
            log.info("%s", words)
