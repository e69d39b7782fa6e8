"""A node with no server, and small datasets for it, for tests of what its operator decides."""

import csv
import json
from contextlib import closing

import numpy as np
from PIL import Image

from dopafed_client.boundary.entries import Release
from dopafed_client.catalogue.past_studies import examples_of
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import init
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose
from programs import in_process


def write_table(folder, *rows, header="file,label,patient"):
    """Each row is a list or a line of CSV. A picture of its own is drawn for each PNG that is not there yet."""
    folder.mkdir(exist_ok=True)
    rows = [row.split(",") if isinstance(row, str) else row for row in rows]
    for path in (folder / row[0] for row in rows):
        if path.suffix == ".png" and not path.exists():
            path.parent.mkdir(exist_ok=True)
            random = np.random.default_rng(list(f"{folder.name}/{path.name}".encode()))
            Image.fromarray(random.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return folder


def write_patients(folder, *ids):
    return write_table(folder, *([f"{number}.png", "xy"[number % 2], patient] for number, patient in enumerate(ids)))


def examples_at(home):
    """The examples that a node's one study had."""
    node = NodeHome(home)
    with closing(node.ledger()) as ledger:
        return examples_of(node, ledger, node.proposal(*ledger.accounts()))


class LoneNode:
    def __init__(self, folder, *cap_flags):
        self.folder, self.cap_flags = folder, cap_flags
        self.home = NodeHome(folder) if folder.exists() else init(folder, "a")

    def command(self, *arguments, status=0):
        return in_process("node", *arguments, "--home", self.folder, status=status)

    def add(self, data, *flags, cap=10, status=0):
        return self.command("add", data.name, data, "--epsilon-cap", cap, *self.cap_flags, *flags, status=status)

    def update(self, data, *flags, status=0):
        return self.command("update", data.name, *flags, status=status)

    def propose(self, **changes):
        """Keys of `changes` have __ for a dot. The study costs a little less than ε = 3."""
        values = {
            "classes": ["x", "y"],
            "hospitals": [self.home.membership.hospital, "b", "c"],
            "model.name": "cnn",
            "model.image_size": 8,
        }
        values |= {"evaluation.share": 0.0, "training.sampling_rate": 1.0, "training.rounds": 2}
        if "model" in changes:
            del values["model.name"], values["model.image_size"]
        plan = Plan().changed(values | {key.replace("__", "."): value for key, value in changes.items()})
        identities = {self.home.membership.hospital: public_identity(self.home.identity), "b": "b" * 64, "c": "c" * 64}
        self.home.keep_proposal(study := propose(plan, identities, model_spec(plan, 0, Machine()), None))
        self.digest = study.digest
        return study

    def approve(self, data, *flags, status=0, **changes):
        return self.command("approve", self.propose(**changes).digest, "--dataset", data.name, *flags, status=status)

    def release(self):
        with closing(self.home.ledger()) as ledger:
            obeyed = {"exclusions": len(ledger.exclusions())}
            ledger.record(
                Release(digest=self.digest, stage="training", round=1, hospitals=3, sha256="0" * 64, **obeyed)
            )

    def frozen(self):
        """The files of the last study, by name."""
        with closing(self.home.ledger()) as ledger:
            files = self.home.file_list(ledger.accounts()[self.digest].approval).files
        return {file.path.rpartition("/")[2]: file for file in files}

    def patients(self):
        return sorted({file.patient for file in self.frozen().values()})

    def close(self):
        """Spend the last study, and withdraw from it."""
        self.release()
        self.command("withdraw", self.digest)

    def totals(self, key):
        return {dataset["name"]: dataset[key] for dataset in self.statement()["datasets"]}

    def statement(self):
        return json.loads(self.command("ledger", "--json").out)

    def left(self):
        return {dataset["name"]: round(dataset["epsilon_left"], 1) for dataset in self.statement()["datasets"]}

    def charged(self):
        return {dataset["name"]: round(dataset["epsilon_charged"], 1) for dataset in self.statement()["datasets"]}
