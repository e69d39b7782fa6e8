"""Preparing a study's sources without windows, for tests that do not look at the time."""

from dopafed_client.boundary.pacing import Unpaced
from dopafed_client.boundary.preparation import prepare


def prepare_unpaced(files, public, terms, key, machine, progress, only=None, catalogued=tuple):
    return prepare(files, public, terms, key, machine, progress, only, catalogued, Unpaced())
