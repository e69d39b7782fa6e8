"""`node run` in a thread of the test's own process."""

import logging
import threading
from contextlib import contextmanager, suppress

import pytest

from dopafed_client.home.folder import NodeHome
from dopafed_client.node import connection, service
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from programs import eventually


class RunningNode:
    def __init__(self, site, name, caplog):
        self._site, self._name, self._caplog = site, name, caplog
        self.last_words = None
        self.thread = threading.Thread(target=self._run, daemon=True)

    def _run(self):
        home = NodeHome(self._site.folder / self._name)
        try:
            service.run_node(home, home.machine("cpu"), silent)
        except Exception as error:
            self.last_words = repr(error)

    def _until(self, condition):
        eventually(lambda: self.last_words or condition(), 60)
        assert self.last_words is None

    def connects(self):
        self._until(lambda: self._name in self._site.grid.connected().values())

    def waits_because(self, words):
        def has_said_so():
            return any("will keep trying" in line and words in line for line in self._caplog.messages)

        self._until(lambda: has_said_so() and self._name not in self._site.grid.connected().values())


@contextmanager
def running_node(site, name, caplog):
    """It ends as a real one does: it is revoked, and must then stop and say so."""
    node = RunningNode(site, name, caplog)
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.INFO, "dopafed_client"):
        patch.setattr(connection, "_MAX_WAIT", 0.25)
        node.thread.start()
        try:
            yield node
        finally:
            with suppress(UserError):
                site.server.revoke(name)
        node.thread.join(60)
    assert "has revoked this certificate" in node.last_words
