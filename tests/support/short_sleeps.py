"""Faster polling for Flower's own programs, which sleep for up to three seconds between looks for a message."""

import time

_MAX_SECONDS = 0.3


def shorten_sleeps():
    sleep = time.sleep
    time.sleep = lambda seconds: sleep(min(seconds, _MAX_SECONDS))
