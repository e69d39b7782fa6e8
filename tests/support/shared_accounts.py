"""One computation of each ε for all of a test run's processes.

The server and every hospital account for the same study, each in a process of its own, and many tests have the same
study. The accountant is a pure function, so the first process that needs an answer computes it and the others read it.
"""

import hashlib
import pickle
from contextlib import contextmanager
from functools import partial

import pytest
from filelock import FileLock

import warm_start


@contextmanager
def shared_accounts(folder):
    """Keep the answers in `folder`, for this process and for the processes that are forked for it."""
    with pytest.MonkeyPatch.context() as patch:
        _share(folder, patch)
        patch.setattr(warm_start, "preparations", [*warm_start.preparations, partial(_share, folder)])
        yield


def _share(folder, patch=None):
    from dopafed_common.privacy import accounting
    from dopafed_common.study import guarantee

    patch = patch or pytest.MonkeyPatch()
    for module, name in ((accounting, "_epsilons"), (guarantee, "covering_mu")):
        patch.setattr(module, name, partial(_answer, folder, getattr(module, name)))


def _answer(folder, function, *arguments, **keywords):
    path = folder / hashlib.sha256(repr((function.__name__, arguments, keywords)).encode()).hexdigest()
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                # A test may kill this process at any moment, so the file appears only when it is whole.
                path.with_suffix(".new").write_bytes(pickle.dumps(function(*arguments, **keywords)))
                path.with_suffix(".new").rename(path)
    return pickle.loads(path.read_bytes())
