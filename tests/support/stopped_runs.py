"""A small study that a test can stop in a round and resume, through the run folder as `server run` does."""

from contextlib import closing

import pytest

from dopafed_client.boundary.entries import Release
from dopafed_common.display import silent
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.plan import Plan
from dopafed_server import app
from dopafed_server.rounds.delays import Limits
from dopafed_server.run_folder import RunFolder
from local_site import faulty


class Stopped(Exception):
    """It stands for a kill of the server."""


class Run:
    def __init__(self, site, data, names="abc", faults=None, changes=None):
        site.enrol(names, data)
        values = {"classes": site.classes, "hospitals": list(names), "model.name": "cnn", "model.image_size": 8}
        values |= {"evaluation.share": 0.0, "training.rounds": 6, "training.sampling_rate": 1.0}
        self.site, self.folder, self.plan = site, site.folder / "run", Plan().changed(values | (changes or {}))
        self.asked = []
        self.study = self.job().study
        site.approve(self.study)
        for name in names:
            site.connect(name, faulty((faults or {}).get(name)))

    def job(self):
        identities = {name: public_identity(node.identity) for name, node in self.site.nodes.items()}
        return RunFolder(self.folder, self.plan, lambda *_: True).job(
            lambda: identities, Machine(), silent, Limits.fixed(120)
        )

    def go(self, live=None, after=lambda stage, number: None):
        """`after` is called when the hospitals have answered a round, before the server has done anything more."""
        private_sum = app.private_sum

        def watched(grid, study, stage, number, *rest):
            self.asked.append((stage.name, number))
            outcome = private_sum(grid, study, stage, number, *rest)
            after(stage.name, number)
            return outcome

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(app, "private_sum", watched)
            return self.site.run(self.job(), live)

    def stop_in(self, *place):
        def stop(*reached):
            if reached == place:
                raise Stopped

        with pytest.raises(Stopped):
            self.go(after=stop)

    def released(self, name):
        """The stage and the round of each release in a hospital's ledger."""
        with closing(self.site.nodes[name].ledger()) as ledger:
            return [(entry.stage, entry.round) for _, entry in ledger.entries() if isinstance(entry, Release)]
