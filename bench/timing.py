"""A server times two real nodes, whose datasets differ in one patient, and tries to tell which is which.

    python bench/timing.py [--pairs 4] [--trials 3] [--attacks class,graph,rounds]

| Attack | What the server does | What it times |
|---|---|---|
| class | It keeps one study open, and proposes another that adds the target's class. | Proposal to ready |
| graph | It sends an ONNX graph whose Where is slow on the target's images. | Proposal to ready |
| rounds | It changes the head's fixed layers in each of 50 rounds. | All 50 replies |

A script approves each proposal the moment that it arrives, so no person's delay hides anything. The first two studies
lapse and cost nothing, and the third has ε = 0.1, so the best allowed AUC is 0.5 or barely more. Each attack is also
run on nodes whose protection is taken out, to show that it works. Each of several new pairs of nodes gives some
trials, so that no quirk of one process passes for the target. It needs Linux, and the default backbone.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Message
from PIL import Image
from scipy.stats import mannwhitneyu

import warm_start
from dopafed import load_image
from dopafed.simulation.setup import free_port
from dopafed_client.boundary import pacing
from dopafed_client.consent.approval import withdraw
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.node.join import join
from dopafed_common.data.listing import read_listing
from dopafed_common.identity.keys import SignedKey, public_identity
from dopafed_common.inputs.backbones import onnx_plan
from dopafed_common.inputs.backbones.files import keep_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.privacy.masks import Masker
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import OFFER, ROUND, Round, pack, unpack
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose
from dopafed_server.transport.endpoint import listening
from dopafed_server.transport.grid import StreamGrid

WITH, WITHOUT = "with", "without"
_OTHERS, _TARGET_IMAGES, _ROUNDS, _SLOW_LAYERS = 20, 8, 50, 5
_INVENTED = {name: Ed25519PrivateKey.generate() for name in ("second", "third")}


def unprotect() -> None:
    """Take out the waiting, and put onnxruntime's own Where back."""
    pacing.wait_until = lambda *_: None
    onnx_plan._Planner._where = lambda planner, *inputs, shape: planner._add("Where", *inputs)


def write_dataset(folder: Path, has_target: bool) -> Path:
    """The target alone has the class `rare`, and nearly white images."""
    folder.mkdir()
    random, rows = np.random.default_rng(0), ["file,label,patient"]
    for number in range(_OTHERS + _TARGET_IMAGES * has_target):
        is_target = number >= _OTHERS
        pixels = random.integers(250 * is_target, 256, (64, 64, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append(f"{number}.png,rare,target" if is_target else f"{number}.png,{'ab'[number % 2]},p{number}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def write_slow_graph(folder: Path) -> str:
    """On a white image the condition of its Where is random, and on any other it is always false."""
    nodes = [
        "m = ReduceMean <keepdims = 0> (x) w = Greater(m, white) b = And(w, coins)",
        "y0 = GlobalAveragePool(x)",
    ]
    for layer in range(_SLOW_LAYERS):
        nodes.append(
            f"c{layer} = Where(b, m, half) k{layer} = ReduceMean <keepdims = 0> (c{layer}) "
            f"y{layer + 1} = Add(y{layer}, k{layer})"
        )
    heading = '<ir_version: 10, opset_import: ["" : 20]> slow (float[batch, 3, 56, 56] x) => (y)'
    model = onnx.parser.parse_model(f"{heading} {{ {' '.join(nodes)} y = Flatten(y{_SLOW_LAYERS}) }}")
    coins = np.random.default_rng(0).random(1_000_000) < 0.5
    constants = {"white": np.float32(1.8), "half": np.float32(0.5), "coins": coins}
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    folder.mkdir()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    return str(folder)


class Hospital:
    """A running node, as the server sees it, and its scripted operator."""

    def __init__(self, name: str, folder: Path, server: ServerHome, grid: StreamGrid, stack: ExitStack) -> None:
        self.name, self._grid = name, grid
        self.home = join(folder / name, server.invite(name, folder))
        listing = read_listing(write_dataset(folder / f"{name}-images", has_target=name == WITH))
        load_image(listing.rows[0].path)  # Otherwise the first hospital's capacity would count the decoder's import.
        add_dataset(self.home, "images", listing, epsilon_cap=50.0, delta_cap=1e-2, unit=None, colluders=1)
        node = stack.enter_context(self._start("run"))
        stack.callback(node.kill)
        while name not in grid.connected().values():
            time.sleep(0.1)
        (self._node,) = (number for number, hospital in grid.connected().items() if hospital == name)

    def study(self, classes: list[str], **settings: object) -> Study:
        values = {"classes": classes, "hospitals": [self.name, *_INVENTED], "model.image_size": 56}
        values |= {"privacy.epsilon": 0.1, "training.rounds": _ROUNDS, "evaluation.share": 0.0}
        plan = Plan().changed(values | {key.replace("__", "."): value for key, value in settings.items()})
        identities = {name: public_identity(key) for name, key in {self.name: self.home.identity, **_INVENTED}.items()}
        return propose(plan, identities, model_spec(plan, 0, Machine()), None)

    def get_ready(self, study: Study) -> tuple[SignedKey, float]:
        """Return the node's key, and the seconds from the start of the approval until it came."""
        self._ask(OFFER, pack(payload=study.document))
        start = time.monotonic()
        with self._start("approve", study.digest) as approval:
            reply = self._ask(OFFER, pack(payload=study.document))
            while reply.has_error():
                assert approval.poll() in (None, 0), "the approval failed"
                time.sleep(0.02)
                reply = self._ask(OFFER, pack(payload=study.document))
            return SignedKey.checked(unpack(reply.content)[0], "The key"), time.monotonic() - start

    def time_getting_ready(self, study: Study) -> float:
        seconds = self.get_ready(study)[1]
        withdraw(self.home, study.digest)
        return seconds

    def time_rounds(self, study: Study) -> float:
        roster = [self.get_ready(study)[0]]
        for name, identity in _INVENTED.items():
            roster.append(SignedKey.sign(name, identity, Masker(Masker.new_secret()).public_key, study))
        roster.sort(key=lambda key: key.hospital)
        head, seconds = build(study.terms.model, study.terms.outputs), 0.0
        for number in range(1, _ROUNDS + 1):
            head.direction.normal_()
            content = pack(Round(digest=study.digest, stage="training", number=number, roster=roster), weights_of(head))
            start = time.monotonic()
            assert self._ask(ROUND, content).has_content()
            seconds += (time.monotonic() - start) * (number > 1)  # The first reply includes a warm-up.
        withdraw(self.home, study.digest)
        return seconds

    def _ask(self, kind: str, content: object) -> Message:
        (reply,) = self._grid.send_and_receive([Message(content, self._node, kind)], timeout=600)
        return reply

    def _start(self, *arguments: str) -> subprocess.Popen[bytes]:
        command, nothing = ["dopafed", "node", *arguments, "--home", self.home.folder.parent], subprocess.DEVNULL
        return subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing)


@contextmanager
def two_hospitals(is_protected: bool) -> Iterator[tuple[Path, list[Hospital]]]:
    import timing  # A forked node finds `unprotect` by its module's name, which therefore cannot be __main__.

    warm_start.preparations = [] if is_protected else [timing.unprotect]
    with tempfile.TemporaryDirectory(prefix="timing-") as scratch, ExitStack() as stack:
        folder = Path(scratch)
        server = ServerHome.create(folder / "server", f"127.0.0.1:{free_port()}", None)
        grid = stack.enter_context(listening(server))
        grid.expect(2**16)
        yield folder, [Hospital(name, folder, server, grid, stack) for name in (WITH, WITHOUT)]


def run_attack(attack: str, is_protected: bool, trials: int) -> dict[str, list[float]]:
    with two_hospitals(is_protected) as (folder, hospitals):
        settings = {"model__name": write_slow_graph(folder / "graph")} if attack == "graph" else {}
        for hospital in hospitals:
            if settings:
                keep_backbone(folder / "graph", hospital.home.backbones)
            # This study stays open, which keeps the cache warm and the node's worker running.
            hospital.get_ready(hospital.study(["a", "b"], **settings))
        timed = Hospital.time_rounds if attack == "rounds" else Hospital.time_getting_ready
        times: dict[str, list[float]] = {WITH: [], WITHOUT: []}
        for trial in range(trials):
            for hospital in hospitals[:: -1 if trial % 2 else 1]:
                times[hospital.name].append(timed(hospital, hospital.study(["a", "b", "rare"], **settings)))
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--attacks", default="class,graph,rounds")
    arguments = parser.parse_args()
    print("| Attack | Node | Time with the target, over that without | AUC | p |\n|---|---|---|---|---|")
    for attack in arguments.attacks.split(","):
        for is_protected in (False, True):
            runs = [run_attack(attack, is_protected, arguments.trials) for _ in range(arguments.pairs)]
            times = {name: [seconds for run in runs for seconds in run[name]] for name in (WITH, WITHOUT)}
            test = mannwhitneyu(times[WITH], times[WITHOUT])
            ratio, auc = np.median(times[WITH]) / np.median(times[WITHOUT]), test.statistic / len(times[WITH]) ** 2
            node = "as it is" if is_protected else "unprotected"
            print(f"| {attack} | {node} | {ratio:.3f} | {auc:.2f} | {test.pvalue:.2g} |", flush=True)


if __name__ == "__main__":
    with warm_start.forking():
        main()
