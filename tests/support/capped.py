"""Running a script of the tests in a process whose memory and processor time the system caps."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

GIB = 2**30


def cap(memory, seconds):
    """The cap on time only stops a hang."""
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_script(name, *arguments):
    """Its output. The threads of a linear algebra library would each count against the cap."""
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(name), *map(str, arguments)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
