"""A hospital's heavy work beside the plain libraries', in one process with all cores.

    python bench/computing.py embedding|squeezenet DATA_FOLDER/aptos

It prints our seconds and then the baseline's. Each is the least of three tries, which take turns.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch.nn.functional import cross_entropy

from dopafed.simulation.audit.canaries import approved_ledger
from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.preparation import over_patients
from dopafed_client.boundary.release import Agreement, release
from dopafed_common.data.images import load_image, resized
from dopafed_common.data.listing import read_listing
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.study.plan import Plan
from dopafed_common.wire.messages import Round
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose

IMAGES = 100
BY_IMAGE = Plan().changed({"classes": list("abcde"), "hospitals": list("abcdefghij"), "privacy.unit": "image"})


def min_seconds(*works: Callable[[], object]) -> list[float]:
    seconds = np.zeros((3, len(works)))
    for attempt, place in np.ndindex(seconds.shape):
        started = time.monotonic()
        works[place]()
        seconds[attempt, place] = time.monotonic() - started
    return seconds.min(axis=0).tolist()


def pixels_of(paths: list[Path]) -> torch.Tensor:
    return torch.from_numpy(np.stack([resized(load_image(path), 224) for path in paths]))


def embedding(paths: list[Path]) -> tuple[float, float]:
    """From a hospital's training files to features, with nothing cached. The baseline takes its best batch size."""
    import transformers

    paths = paths[:64]
    reader = InputReader(model_spec(BY_IMAGE, 0, Machine()).input, Machine(), quick=True)
    plain = transformers.AutoModel.from_pretrained(DEFAULT_BACKBONE).eval()

    @torch.inference_mode()
    def plainly(size: int) -> None:
        for start in range(0, len(paths), size):
            plain(pixels_of(paths[start : start + size]))

    ours, *theirs = min_seconds(
        lambda: reader.read(paths), *(lambda size=size: plainly(size) for size in (1, 2, 4, 8, 16))
    )
    return ours / len(paths), min(theirs) / len(paths)


def squeezenet(paths: list[Path]) -> tuple[float, float]:
    """The paper's batch at one hospital of ten: a whole release, against Opacus' step at its best micro-batch."""
    settings = {"model.name": "squeezenet", "training.sampling_rate": 1.0, "evaluation.share": 0.0}
    plan, keys = BY_IMAGE.changed(settings), {name: Ed25519PrivateKey.generate() for name in BY_IMAGE.hospitals or ()}
    study = propose(
        plan, {name: public_identity(key) for name, key in keys.items()}, model_spec(plan, 0, Machine()), None
    )
    agreements, names = [Agreement.new(study, *hospital) for hospital in keys.items()], list(map(str, paths))
    pixels, labels = pixels_of(paths), torch.arange(len(paths)) % 5
    cohort = Cohort(pixels, labels, [[place] for place in range(len(paths))], names, names)
    sources = {"training": over_patients(study.terms.stage("training"), [cohort], study.terms, Machine())}
    network = build(study.terms.model, 5)
    network.linear.reset_parameters()
    query, numbers = weights_of(network), iter(range(1, 100))

    # As torchvision lays it out in memory: Opacus gives wrong gradients with the channels last.
    stock = GradSampleModule(
        torch.nn.Sequential(*network.features, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), network.linear)
    )
    optimiser = DPOptimizer(
        torch.optim.SGD(stock.parameters(), 0.002), noise_multiplier=1.15, max_grad_norm=2, expected_batch_size=IMAGES
    )

    def by_opacus(size: int) -> None:
        for start in range(0, len(paths), size):
            cross_entropy(stock(pixels[start : start + size]), labels[start : start + size]).backward()
            optimiser.signal_skip_step(start + size < len(paths))
            optimiser.step()
            optimiser.zero_grad()

    with tempfile.TemporaryDirectory() as scratch:
        ledger = approved_ledger(Path(scratch, "ledger"), study, keys)

        def ours() -> None:
            roster = [agreement.own_key for agreement in agreements]
            request = Round(digest=study.digest, stage="training", number=next(numbers), roster=roster)
            release(request, query, agreements[0], sources, ledger, 0, nullcontext)

        seconds, *theirs = min_seconds(ours, *(lambda size=size: by_opacus(size) for size in (4, 10, 25)))
    return seconds, min(theirs)


if __name__ == "__main__":
    files = [record.path for record in read_listing(Path(sys.argv[2])).split("train")[:IMAGES]]
    print(*{"embedding": embedding, "squeezenet": squeezenet}[sys.argv[1]](files))
