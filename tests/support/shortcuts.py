"""Patches that spare the tests repeated work, in their own process and in the processes that are forked for it."""

import hashlib
import pickle
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
from filelock import FileLock

import warm_start


@contextmanager
def everywhere(change, *arguments):
    """Call `change(patch, *arguments)` here and at the start of each forked program. `patch` is a MonkeyPatch."""
    with pytest.MonkeyPatch.context() as patch:
        change(patch, *arguments)
        patch.setattr(warm_start, "preparations", [*warm_start.preparations, partial(_for_good, change, arguments)])
        yield


def _for_good(change, arguments):
    change(pytest.MonkeyPatch(), *arguments)


def first_trial_only(patch):
    """Try only a stage's first query on blank patients, and let its estimate set the windows of the later rounds.

    A test has so few patients that the blanks would take most of a round's time.
    """
    from dopafed_client.boundary.blanks import RoundTrial

    try_query, estimates = RoundTrial.__call__, weakref.WeakKeyDictionary()

    def estimate(trial, query):
        if trial not in estimates:
            estimates[trial] = try_query(trial, query)
        return estimates[trial]

    patch.setattr(RoundTrial, "__call__", estimate)


def default_rounds(patch, rounds):
    """Change every family's default number of rounds, for a test that runs a documented command as it is written."""
    from dopafed_common.models.families import FAMILIES

    for family in FAMILIES.values():
        patch.setitem(vars(family), "rounds", rounds)  # A family is frozen.


def shared_accounts(patch, folder):
    """Keep the accountant's answers in `folder`, where the first process that needs one leaves it for the others.

    The accountant is a pure function. The server and every hospital ask it about the same study, and so do many tests.
    """
    from dopafed_common.privacy import accounting
    from dopafed_common.study import guarantee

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
