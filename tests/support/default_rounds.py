"""Fewer rounds of training by default, for tests that run a documented command just as it is written."""

from contextlib import contextmanager
from functools import partial

import pytest

import warm_start
from dopafed_common.models.families import FAMILIES


@contextmanager
def default_rounds(rounds):
    """Change every family's default, in this process and in the processes that are forked for it."""
    with pytest.MonkeyPatch.context() as patch:
        _set_rounds(rounds, patch)
        patch.setattr(warm_start, "preparations", [*warm_start.preparations, partial(_set_rounds, rounds)])
        yield


def _set_rounds(rounds, patch=None):
    patch = patch or pytest.MonkeyPatch()
    for family in FAMILIES.values():
        patch.setitem(vars(family), "rounds", rounds)  # A family is frozen.
