import ctypes
import functools
import gc
import json
import os
import platform
import shutil
import tempfile
from pathlib import Path

import pytest

import warm_start
from dopafed_common import tune_garbage_collector
from shortcuts import everywhere, first_trial_only, shared_accounts

# Test files run side by side and their tensors are tiny, so a second thread only adds the cost of waking it. Where
# there are several, they must not spin while they wait. NumPy and torch read these when imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
tune_garbage_collector()

# glibc returns each large array to the system, and the page faults of the next one cost more than the work on it.
if platform.libc_ver()[0] == "glibc":
    M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
    for setting, value in {M_TRIM_THRESHOLD: 2**30, M_MMAP_MAX: 0, M_ARENA_MAX: 1}.items():
        ctypes.CDLL(None).mallopt(setting, value)

# These go first, so that no worker is left with one at the end. The files that mostly wait are far apart, so that two
# workers always have work for the cores: deployment, superlink, running_node, pages and server_commands.
SLOWEST = [
    *("deployment", "simulate", "segmentation", "manual", "neighbours", "release_noise", "superlink", "tutorial"),
    *("faults", "limits", "use", "running_node", "survey_and_validation", "exams", "regression", "distillation"),
    *("pages", "large_studies", "rounds", "adapt", "compose", "evaluation", "server_commands"),
    *("consortium", "pacs"),
]
QUICK = {
    *("accounting", "assignment", "data", "dicom", "exact", "images", "label_forms", "labels", "noise", "scoring"),
    *("study_file", "approval", "ledger", "masks", "stored_proposals", "votes", "balance", "tables"),
    *("breakages", "links", "cap_rules", "gaussian_cover", "private_scores", "volumes", "layouts"),
    *("display", "short_summary", "text", "pooling", "survival", "columns"),
}
# In those files, the tests with these words in their names take seconds each.
NOT_QUICK = ["a_simulation_", "through_a_study", "a_long_series", "-gat]"]
# These files show that one patient changes no bit of another's vector, which must hold when threads share a kernel.
THREADED = {"sums", "large_networks", "votes", "failures", "backbone", "onnx_backbone", "findings"}
MEMORY, MIN_FREE_MEMORY = Path("/dev/shm"), 8 * 2**30


def subject(node):
    return node.path.stem.removeprefix("test_")


def pytest_addoption(parser):
    parser.addoption("--noise-seed", type=int, default=0, help="for the tests that use the seeded_noise fixture")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Keep the tests' files in memory if there is room, since every round syncs several. `--basetemp` keeps them."""
    if not config.option.basetemp and MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > MIN_FREE_MEMORY:
        folder = tempfile.TemporaryDirectory(prefix="dopafed-tests-", dir=MEMORY, ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        config.option.basetemp = folder.name


def pytest_ignore_collect(collection_path, config):
    """For `-m quick`, do not even import the files that have no quick test."""
    if config.getoption("markexpr") == "quick" and collection_path.match("test_*.py"):
        is_quick = collection_path.stem.removeprefix("test_") in QUICK
        if not is_quick and "pytest.mark.quick" not in collection_path.read_text(encoding="utf-8"):
            return True
    return None


def pytest_collection_finish():
    gc.freeze()  # The libraries stay to the end, so no collection need look at them again.


def pytest_collection_modifyitems(items):
    for item in items:
        if subject(item) in QUICK and not any(words in item.name for words in NOT_QUICK):
            item.add_marker(pytest.mark.quick)
    items.sort(key=lambda item: SLOWEST.index(subject(item)) if subject(item) in SLOWEST else len(SLOWEST))


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Keep the tests out of the user's cache and home."""
    os.environ["DOPAFED_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DOPAFED_MARKS"] = str(tmp_path_factory.mktemp("marks"))
    os.environ["DOPAFED_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session", autouse=True)
def _warm_start(_own_folders):
    with warm_start.forking():
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_waiting():
    """Windows end at once in the tests' own process. In the programs that they start, windows are real."""
    from dopafed_client.boundary import pacing

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pacing, "wait_until", lambda *_: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def _few_trials(request):
    """Only the client's own tests, and the programs that start cold, try every query on blanks."""
    if request.path.parent.name == "client":
        yield
        return
    with everywhere(first_trial_only):
        yield


@pytest.fixture(scope="module", autouse=True)
def _few_accounts(request, tmp_path_factory):
    """Only the tests of the client and of common, and the programs that start cold, compute every ε for themselves."""
    if request.path.parent.name in ("client", "common"):
        yield
        return
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # Each of xdist's workers has its folder in that of the whole run.
        folder = folder.parent
    (folder / "accounts").mkdir(exist_ok=True)
    with everywhere(shared_accounts, folder / "accounts"):
        yield


@pytest.fixture
def all_threads():
    """Give torch every core, as a deployed node does."""
    import torch

    from dopafed_common.data.parallel import CORES

    before = torch.get_num_threads()
    torch.set_num_threads(CORES)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _threads(request):
    if subject(request.node) in THREADED and "site" not in request.fixturenames:
        request.getfixturevalue("all_threads")


@pytest.fixture(scope="module")
def seeded_noise(request):
    """Make the hospitals' noise repeatable, for a module that bounds the scores of a study."""
    from seeded_noise import seeded

    with seeded(request.config.getoption("noise_seed")):
        yield


@pytest.fixture(scope="session")
def cells(tmp_path_factory):
    from dopafed.simulation.demo import write_cells

    return write_cells(tmp_path_factory.mktemp("data") / "cells", patients=150, images_each=2)


@pytest.fixture(scope="session")
def few_cells(tmp_path_factory):
    """For a study that need not learn anything."""
    from dopafed.simulation.demo import write_cells

    return write_cells(tmp_path_factory.mktemp("few") / "cells", patients=12, images_each=2)


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """A real DINOv2 with random weights, small enough to make on the spot."""
    import torch
    from transformers import Dinov2Config, Dinov2Model

    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8)
    Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    return folder


@pytest.fixture(scope="session")
def backbones(tiny_backbone, tmp_path_factory):
    """Gives the folder of a small backbone of one of transformers' architectures, with random weights."""
    import torch
    import transformers

    vit = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    settings = {
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
        "EfficientNet": {
            "width_coefficient": 0.1,
            "depth_coefficient": 0.2,
            "hidden_dim": 128,
            "initializer_range": 0.5,
        },
        "ViT": vit | {"image_size": 32, "patch_size": 8},
        "ViTMAE": vit | {"image_size": 32, "patch_size": 8},
        "Levit": {"image_size": 96, "hidden_sizes": [32] * 3, "num_attention_heads": [2] * 3, "depths": [1] * 3},
    }

    @functools.cache
    def folder_of(architecture):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(architecture)
        model = transformers.AutoModel.from_config(
            getattr(transformers, f"{architecture}Config")(**settings[architecture])
        )
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.reset_parameters()
                layer.momentum = 1.0
        if architecture in ("ResNet", "EfficientNet"):
            model(4 * torch.rand(16, 3, 32, 32) - 2)  # This gives batch normalisation its statistics.
        model.save_pretrained(folder)
        shutil.copy(tiny_backbone / "preprocessor_config.json", folder)
        return folder

    return folder_of


@pytest.fixture
def site(tmp_path):
    from local_site import open_site

    with open_site(tmp_path / "site") as opened:
        yield opened
