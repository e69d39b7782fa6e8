"""Running the hospital's own command when a study is proposed. No shell is involved, so a study's words stay text."""

import logging
import os
import queue
import shlex
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from typing import NoReturn

from dopafed_common.errors import UserError
from dopafed_common.study.terms import Study

log = logging.getLogger(__name__)

_PATIENCE = 60
# A server that proposes without end must not fill the officer's mailbox, or this node's memory.
_MAX_WAITING, _PAUSE = 20, 10.0


class Notifier:
    def __init__(self, command: str) -> None:
        try:
            self._arguments = shlex.split(command)
        except ValueError as error:
            raise UserError(f"--on-request cannot be read: {error}.") from None
        if not self._arguments or not shutil.which(self._arguments[0]):
            raise UserError(f"--on-request should start with a program that can be run (found {command!r}).")
        self._waiting: queue.Queue[Study] = queue.Queue(_MAX_WAITING)
        threading.Thread(target=self._keep_telling, daemon=True).start()

    def __call__(self, study: Study) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(study)

    def _keep_telling(self) -> NoReturn:
        while True:
            self._tell(self._waiting.get())
            time.sleep(_PAUSE)

    def _tell(self, study: Study) -> None:
        terms = study.terms
        lines = [f"The study {terms.name} waits for your decision.", f"Digest: {study.digest}"]
        lines += [f"{subject}, as the study states it: {words}" for subject, words in terms.about.facts.items()]
        lines.append("Read it with `dopafed node review`, or in the node's console.\n")
        environment = os.environ | {"DOPAFED_STUDY": terms.name, "DOPAFED_DIGEST": study.digest}
        try:
            subprocess.run(
                self._arguments, input="\n".join(lines).encode(), env=environment, timeout=_PATIENCE, check=True
            )
        except subprocess.CalledProcessError as error:
            log.warning("The command for new requests ended with status %d for %s.", error.returncode, terms.name)
        except (OSError, subprocess.TimeoutExpired) as error:  # The arguments may hold a secret, so they are not named.
            log.warning("The command for new requests failed for %s (%s).", terms.name, type(error).__name__)
