"""A decision runs on a thread of its own, since an approval decodes every image and can outlast any request."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from dopafed.display import PACKAGES
from dopafed_common.errors import DopafedError

log = logging.getLogger(__name__)


@dataclass
class Outcome:
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


class _Warnings(logging.Handler):
    """What a command would print beside its result. It hears only the thread that made it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._thread = threading.get_ident()
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.heard.append(record.getMessage())


def started(work: Callable[[], Outcome]) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    threading.Thread(target=lambda: future.set_result(_outcome_of(work)), daemon=True).start()
    return future


def _outcome_of(work: Callable[[], Outcome]) -> Outcome:
    warnings, loggers = _Warnings(), list(map(logging.getLogger, PACKAGES))
    for logger in loggers:
        logger.addHandler(warnings)
    try:
        outcome = work()
    except (DopafedError, OSError) as error:
        outcome = Outcome(error=str(error))
    except Exception:
        log.exception("A decision failed.")
        return Outcome(error="dopafed failed. Ask hospital IT to read the console's log, and look at the ledger.")
    finally:
        for logger in loggers:
            logger.removeHandler(warnings)
    outcome.warnings[:0] = warnings.heard
    return outcome
