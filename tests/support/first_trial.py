"""One trial on blank patients for each stage, for tests that are about neither timing nor a machine's faults.

A node tries every query on blanks before it answers, to choose the round's window. A test has so few patients that the
blanks take most of a round's time. Here a stage's first query is tried as usual, and its estimate serves for the rest.
"""

import weakref
from contextlib import contextmanager

import pytest

import warm_start


@contextmanager
def first_trial_only():
    """Apply this to the hospitals in this process, and to those in the processes that are forked for it."""
    with pytest.MonkeyPatch.context() as patch:
        _keep_estimates(patch)
        patch.setattr(warm_start, "preparations", [*warm_start.preparations, _keep_estimates])
        yield


def _keep_estimates(patch=None):
    from dopafed_client.boundary.blanks import RoundTrial

    try_query, estimates = RoundTrial.__call__, weakref.WeakKeyDictionary()

    def estimate(trial, query):
        if trial not in estimates:
            estimates[trial] = try_query(trial, query)
        return estimates[trial]

    (patch or pytest.MonkeyPatch()).setattr(RoundTrial, "__call__", estimate)
