"""A real server and real nodes in the test's own process, for tests that need to reach inside them."""

import json
import threading
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

from flwr.app import Context, Message, RecordDict

from dopafed_client.consent.approval import approve
from dopafed_client.consent.cards import own_card, trust
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.node.app import client_app
from dopafed_client.node.connection import session
from dopafed_client.node.join import join
from dopafed_client.node.participant import Participant
from dopafed_client.node.worker import Worker
from dopafed_common.data.categories import classes_of
from dopafed_common.data.listing import read_listing
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey, public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import read_result
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.table import named_task
from dopafed_common.wire.messages import OFFER, Refusal, pack, unpack
from dopafed_server.app import server_app
from dopafed_server.control import LiveRun
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.planning.proposal import propose
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.requests import Requests
from dopafed_server.run_folder import Job
from dopafed_server.transport.endpoint import listening
from programs import eventually, free_address


def participant_of(home, machine=None):
    """Its worker is in this process too."""
    return Participant(home, Worker(home, machine or home.machine("cpu"), silent))


def card_of(home):
    (path := home.folder.parent / "own.card").write_bytes(own_card(home).encoded())
    return str(path)


def exchange_cards(homes):
    cards = [card_of(home) for home in homes]
    for home in homes:
        trust(home, cards)


class Site:
    def __init__(self, folder, server, grid, threads):
        self.folder = folder
        self.server = server
        self.grid = grid
        self.nodes = {}
        self._threads = threads

    def enrol(self, names, data, unit=None, cards=True, task=None):
        own = named_task(task)
        listing = own.labels.list_examples(data, AS_FOUND, None) if own else read_listing(data)
        self.classes = None if own else classes_of(listing.records)
        for name in names:
            self.nodes[name] = node = join(self.folder / name, self.server.invite(name, self.folder))
            add_dataset(node, "data", listing, epsilon_cap=10.0, delta_cap=1e-4, unit=unit, colluders=1)
        if cards:
            exchange_cards(self.nodes.values())

    def study(self, **changes):
        return self.job(**changes).study

    def job(self, **changes):
        """Keys of `changes` have __ for a dot."""
        values = {"classes": self.classes, "hospitals": list(self.nodes), "model.name": "cnn", "model.image_size": 8}
        values["evaluation.share"] = 0.0
        plan = Plan().changed(values | {key.replace("__", "."): value for key, value in changes.items()})
        identities = {name: public_identity(node.identity) for name, node in self.nodes.items()}
        images = OwnImages.of(plan)
        model = model_spec(plan, len(images.pool), Machine())
        distillation = images.distillation(plan, model)
        study = propose(plan, identities, model, images.pool_hash, distillation)
        inputs, distilling = images.inputs(model, distillation, plan.trains, Machine(), silent)
        return Job(study, self.folder / "run", inputs, images.test_labels, "test", Limits.fixed(120), distilling)

    def run(self, job, live=None):
        self.grid.expect(max(stage.dimension for stage in job.study.terms.stages))
        server_app(job, Requests(self.grid, self.grid.connected), silent, live or LiveRun(revoked=self.server.revoked))(
            self.grid, Context(0, 1, {}, RecordDict(), {})
        )
        return read_result(job.folder)

    def approve(self, study):
        for node in self.nodes.values():
            node.keep_proposal(study)
            approve(node, study.digest, None)

    def connect(self, name, tamper=None):
        """`tamper` wraps the hospital's answer to a round."""

        def serve():
            with closing(participant_of(self.nodes[name])) as participant:
                if tamper:
                    participant.answer = tamper(participant.answer)
                with suppress(UserError):
                    session(self.nodes[name], client_app(lambda _: nullcontext(participant)))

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


def ask(site, name, kind, header=None, payload=b""):
    """The reply's header and payload, or its refusal."""
    node = next(node for node, hospital in site.grid.connected().items() if hospital == name)
    (reply,) = site.grid.send_and_receive([Message(pack(header, payload), node, kind)], timeout=120)
    if reply.has_error():
        assert reply.error.reason == Refusal(reply.error.code).words
        return Refusal(reply.error.code)
    return unpack(reply.content)


def key_of(site, name, study):
    eventually(lambda: ask(site, name, OFFER, payload=study.document) != Refusal.PREPARING)
    return SignedKey.checked(ask(site, name, OFFER, payload=study.document)[0], "The key")


def faulty(fault):
    """For `Site.connect`. `fault` is a function of the stage, the round and the honest reply."""

    def wrap(answer):
        return lambda header, query: fault(*map(json.loads(header).get, ("stage", "number")), answer(header, query))

    return fault and wrap


def story(result):
    return [(span.stage[0], span.first, span.last, "".join(span.hospitals), span.lost) for span in result.history]


def cut_short(*rounds):
    return lambda stage, number, reply: reply[:-8] if (stage, number) in rounds else reply
