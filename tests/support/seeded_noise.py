"""Repeatable noise for the tests that bound a score.

The product takes no seed. These patches replace its two sources of chance from outside: the stream behind a release's
sample and noise, and the key that holds patients out and gives them teachers. The noise keeps its full size.
"""

import hashlib
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import warm_start
from dopafed_common.privacy.noise import Stream, fresh_stream


@contextmanager
def seeded(seed):
    """Seed the hospitals in this process, and those in the processes that are forked for it."""
    with pytest.MonkeyPatch.context() as patch:
        _seed(seed, patch)
        patch.setattr(warm_start, "preparations", [*warm_start.preparations, partial(_seed, seed)])
        yield


def _seed(seed, patch=None):
    from dopafed_client.boundary import release
    from dopafed_client.home import folder, key_files

    patch = patch or pytest.MonkeyPatch()
    current = threading.local()  # Hospitals in one process each have a thread.
    real_release, real_patient_key = release.release, folder.NodeFolder.patient_key

    def key_for(*purpose):
        return hashlib.sha256(repr((seed, *purpose)).encode()).digest()

    def seeded_release(request, query, agreement, *others):
        current.streams = [Stream(key_for(agreement.own_key.hospital, request.stage, request.number))]
        return real_release(request, query, agreement, *others)

    def stream():
        """A test that calls `release` itself, and not through a node's worker, gets the real noise."""
        seeded_streams = getattr(current, "streams", None)
        return seeded_streams.pop() if seeded_streams else fresh_stream()

    def seeded_patient_key(home):
        current.key = key_for(home.folder.parent.name)
        return real_patient_key(home)

    patch.setattr(release, "release", seeded_release)
    patch.setattr(release, "fresh_stream", stream)
    patch.setattr(folder.NodeFolder, "patient_key", seeded_patient_key)
    patch.setattr(key_files, "secrets", SimpleNamespace(token_bytes=lambda _: current.key))
