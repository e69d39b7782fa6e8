"""A real server and real nodes in the test's own process, for tests that need to reach inside them."""

import threading
from contextlib import ExitStack, closing, contextmanager

from dopafed_client.app import client_app
from dopafed_client.consent.approval import add_dataset, approve
from dopafed_client.node.join import join
from dopafed_client.node.service import _session
from dopafed_client.participant import Participant
from dopafed_common.data.listing import classes_of, read_listing
from dopafed_common.identity.keys import public_identity
from dopafed_common.models.inputs import Machine
from dopafed_common.progress import silent
from dopafed_common.study.plan import Plan
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.proposal import freeze, model_spec
from dopafed_server.transport.endpoint import listening
from programs import eventually, free_address


class Site:
    def __init__(self, folder, server, grid, threads):
        self.folder = folder
        self.server = server
        self.grid = grid
        self.nodes = {}
        self._threads = threads

    def enrol(self, names, data):
        self.classes = classes_of(read_listing(data).records)
        for name in names:
            self.nodes[name] = node = join(self.folder / name, self.server.invite(name, self.folder))
            add_dataset(node, "data", read_listing(data), epsilon_cap=10.0, delta_cap=1e-4, unit=None, colluders=1)

    def study(self, **changes):
        """Keys of `changes` have __ for a dot."""
        values = {"classes": self.classes, "hospitals": list(self.nodes), "model.name": "cnn", "model.image_size": 8}
        plan = Plan().changed(values | {key.replace("__", "."): value for key, value in changes.items()})
        identities = {name: public_identity(node.identity) for name, node in self.nodes.items()}
        return freeze(plan, identities, model_spec(plan, 0, Machine()), None)

    def approve(self, study):
        for node in self.nodes.values():
            node.keep_proposal(study)
            approve(node, study.digest, None)

    def connect(self, name, tamper=None):
        """`tamper` wraps the hospital's answer to a round."""

        def serve():
            with closing(Participant(self.nodes[name], Machine(), silent)) as participant:
                if tamper:
                    participant.answer = tamper(participant.answer)
                _session(self.nodes[name], client_app(participant))

        before = set(self.grid.connected())
        thread = threading.Thread(target=serve)
        thread.start()
        self._threads.callback(thread.join)
        eventually(lambda: set(self.grid.connected()) - before)


@contextmanager
def open_site(folder):
    server = ServerHome.create(folder, free_address(), None)
    with ExitStack() as threads, listening(server) as grid:
        yield Site(folder, server, grid, threads)
