"""All that may decide how this process rounds. Two processes that agree in it are taken to give the same bits."""

import functools
import hashlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

import dopafed_common

_OF_A_PROCESSOR = "model name", "cpu family", "model", "cache size", "CPU implementer", "CPU part"
_INSTRUCTIONS = "flags", "Features"
_VARIABLES = "ATEN_", "CUBLAS_", "DNNL_", "MKL_", "NPY_", "NVIDIA_TF32_", "ONEDNN_", "OPENBLAS_", "OV_"
"""With variables whose names begin so, the libraries choose other kernels."""


def rounding_facts(device: str) -> frozenset[str]:
    """Return the processor, the threads, the libraries and their settings, each in words."""
    facts = {f"{torch.get_num_threads()} threads", *_processor(), *_software()}
    facts |= {f"{name}={value}" for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    if device == "cuda":
        facts.add(torch.cuda.get_device_name())
    return frozenset(facts)


def hash_of(facts: Iterable[str]) -> str:
    """Return a name for some facts, whatever their order."""
    return hashlib.sha256(repr(sorted(facts)).encode()).hexdigest()[:32]


def _processor() -> Iterator[str]:
    yield platform.machine()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
            name, _, value = (part.strip() for part in line.partition(":"))
            if name in _OF_A_PROCESSOR:
                yield f"the processor's {name} {value}"
            elif name in _INSTRUCTIONS:
                yield from (f"the processor's flag {flag}" for flag in value.split())


@functools.cache
def _software() -> list[str]:
    sources = (hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(*dopafed_common.__path__).rglob("*.py"))
    packages = [f"{package.name} {package.version}" for package in importlib.metadata.distributions()]
    return [f"Python {platform.python_version()}", f"the sources {hash_of(sources)[:8]} of dopafed", *packages]
