"""Random numbers from a cipher stream: the only randomness behind noise, sampling and masks."""

import math
import os
from fractions import Fraction

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray


class Stream:
    """AES-256 in counter mode. A key must be used for one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def read(self, size: int) -> bytes:
        return self._cipher.update(bytes(size))

    def words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self.read(8 * count), dtype="<u8")


def fresh_stream() -> Stream:
    return Stream(os.urandom(32))


def poisson_sample(population: int, rate: float, stream: Stream) -> NDArray[np.intp]:
    """Choose each member on its own, with a probability that is `rate` rounded down to 64 bits."""
    if rate == 1:
        return np.arange(population)
    return np.flatnonzero(stream.words(population) < np.uint64(math.floor(Fraction(rate) * 2**64)))
