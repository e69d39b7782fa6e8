"""Start dopafed's and Flower's programs by forking a process that has imported their libraries already.

A new interpreter spends about ten seconds on imports, and a fork takes a tenth of one. Within `forking()`,
`subprocess.Popen` hands these commands to a warm parent:

    python [-P] -m dopafed[.MODULE] ...     dopafed ...     flwr ...     flwr-* ...     flower-* ...

Any other command starts as usual, and so does one of these that is given by its path or has other PYTHON* variables.

The new process has the arguments, environment, folder and standard streams that were asked for. It is also a true
child of the caller, so signals, exit statuses and process trees are as they would be: the warm parent forks twice, and
Linux gives the orphan to the caller, which is a subreaper for that moment. Each new process first forks a warm parent
of its own, so that the same holds for the programs that it starts. A warm parent ends with the process that it serves.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import pkgutil
import runpy
import socket
import subprocess
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

PROCESS_NAME = "warm-parent"
SCRIPTS = Path(sysconfig.get_path("scripts"))

preparations: list[Callable[[], object]] = []
"""Each forked process calls these before its program, and hands them on to its own children."""

_PACKAGES = ["dopafed_common", "dopafed_client", "dopafed_server", "dopafed"]
_MAIN_MODULES = ["dopafed.__main__", "dopafed.simulation.launcher"]
_LIBRARIES = [
    "bs4",
    "cryptography.hazmat.backends.openssl.backend",
    "grpc._channel",
    "grpc._server",
    "flwr.cli.app",
    "flwr.supercore.cli",
    "flwr.superlink.cli",
    "flwr.supernode.cli",
    "huggingface_hub.file_download",
    "sklearn.metrics",
    "transformers.models.dinov2.modeling_dinov2",
]
# The libraries read these when they are imported. A thread in the warm parent would not survive the fork.
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_MAX_REQUEST_BYTES = 2**17

_execute_child = subprocess.Popen._execute_child


class _Request(NamedTuple):
    module: str | None
    """It is None for an installed script, whose path is the first of `argv`."""
    argv: list[str]
    environment: dict[str, str]
    folder: str
    starts_session: bool
    preexec_fn: Callable[[], object] | None
    preparations: list[Callable[[], object]]


class _WarmParent:
    """The caller's end of the connection. Without one, the first request starts the warm parent."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        self._connection = connection
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        self._python_settings = _python_settings(dict(os.environ))
        self._environment = os.environ | _ENVIRONMENT

    def can_serve(self, environment: dict[str, str]) -> bool:
        return _python_settings(environment) == self._python_settings

    def fork(self, request: _Request, streams: list[int]) -> int:
        """Return the id of a new child of this process."""
        with self._lock:
            connection = self._connection or self._start()
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                socket.send_fds(connection, [pickle.dumps(request)], streams)
                process_id = int(connection.recv(32))
                connection.recv(32)  # The process in between has ended, so the new one is ours.
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0)
        return process_id

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        if self._connection:
            self._connection.close()

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = f"import sys; sys.path[:] = {sys.path!r}; import {__name__}; {__name__}._main({theirs.fileno()})"
        # Python remembers whether a standard stream can seek. With pipes it never tries, whatever they become later.
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program], env=self._environment, pass_fds=[theirs.fileno()], **streams
            )
        if not ours.recv(32):
            raise RuntimeError(f"The warm parent did not start:\n{self._process.communicate()[0]}")
        self._connection = ours
        return ours


@contextmanager
def forking() -> Iterator[None]:
    """Have `subprocess.Popen` fork the programs that it can. On other systems than Linux, nothing changes."""
    parent, before = _WarmParent(), subprocess.Popen._execute_child
    if sys.platform == "linux":
        _redirect_popen(parent)
    try:
        yield
    finally:
        subprocess.Popen._execute_child = before
        parent.close()


def _redirect_popen(parent: _WarmParent) -> None:
    signature = inspect.signature(_execute_child)

    def execute_child(popen: subprocess.Popen[Any], *arguments: Any) -> None:
        given = signature.bind(popen, *arguments).arguments
        request = _request(given)
        if request is None or not parent.can_serve(request.environment):
            _execute_child(popen, *arguments)
            return
        streams = [given["p2cread"], given["c2pwrite"], given["errwrite"]]
        for standard, descriptor in enumerate(streams):
            if descriptor == -1:
                streams[standard] = standard
        popen.pid = parent.fork(request, streams)
        popen._child_created = True
        popen._close_pipe_fds(
            *(given[end] for end in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"))
        )

    subprocess.Popen._execute_child = execute_child


def _request(given: dict[str, Any]) -> _Request | None:
    """Translate Popen's arguments, or return None if the command needs a new interpreter or is another program."""
    if given["shell"] or given["pass_fds"] or not isinstance(given["args"], list | tuple):
        return None
    match [os.fsdecode(word) for word in given["args"]]:
        case [sys.executable, "-m", module, *rest] | [sys.executable, "-P", "-m", module, *rest]:
            if not module.startswith("dopafed"):
                return None
            argv = [module, *rest]
        case [script, *rest] if script.partition("-")[0] in ("dopafed", "flwr", "flower"):
            module, argv = None, [str(SCRIPTS / script), *rest]
        case _:
            return None
    environment = dict(os.environ if given["env"] is None else given["env"])
    folder = os.path.abspath(given["cwd"] or ".")
    return _Request(module, argv, environment, folder, given["start_new_session"], given["preexec_fn"], preparations)


def _python_settings(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name.startswith("PYTHON")}


def _prctl(option: int, value: int | bytes) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def _main(descriptor: int) -> NoReturn:
    """Be the first warm parent. Every process that descends from it carries on in this function."""
    gc.disable()
    _import_everything()
    _fill_caches()
    gc.freeze()
    gc.enable()
    connection = socket.socket(fileno=descriptor)
    connection.send(b"ready")
    while True:
        request, streams = _serve(connection)
        _enter(request)
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            connection.close()
            _redirect_popen(_WarmParent(ours))
            _run(request, streams)
        ours.close()
        for stream in streams:
            os.close(stream)


def _import_everything() -> None:
    for package in _PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            if module.name not in _MAIN_MODULES:
                importlib.import_module(module.name)
    for library in _LIBRARIES:
        importlib.import_module(library)
    for finalizer in list(weakref.finalize._registry):  # torch would unregister all its operators at every exit.
        finalizer.atexit = False


def _fill_caches() -> None:
    """Do the work that each process would otherwise repeat for its first image, report and backbone."""
    from PIL import Image

    from dopafed_common.reports import rendering

    Image.preinit()
    templates = rendering._environment(rendering.REPORTS)
    for name in templates.list_templates(extensions=["html", "svg"]):
        templates.get_template(name)
    with suppress(ImportError):  # Older versions of transformers lack this table.
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("dinov2")


def _serve(connection: socket.socket) -> tuple[_Request, list[int]]:
    """Fork a process for each request. This returns only in the new process, with its request and streams."""
    _prctl(_PR_SET_NAME, PROCESS_NAME.encode())
    while True:
        try:
            message, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        except (OSError, KeyboardInterrupt):
            os._exit(0)
        if not message:
            os._exit(0)
        in_between = os.fork()
        if in_between == 0:
            process_id = os.fork()
            if process_id == 0:
                connection.close()
                _prctl(_PR_SET_NAME, b"python")
                return pickle.loads(message), streams
            with suppress(OSError):
                connection.send(str(process_id).encode())
            os._exit(0)
        for stream in streams:
            os.close(stream)
        os.waitpid(in_between, 0)
        with suppress(OSError):  # The caller may have been killed meanwhile.
            connection.send(b"adopted")


def _enter(request: _Request) -> None:
    """Take on what the new process and its own warm parent share."""
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    if request.starts_session:
        os.setsid()
    if request.preexec_fn:
        request.preexec_fn()


def _run(request: _Request, streams: list[int]) -> NoReturn:
    """Run the program and end as Python does, but without taking the libraries apart."""
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.argv, status = request.argv, 0
    preparations[:] = request.preparations
    try:
        for prepare in preparations:
            prepare()
        if request.module:
            sys.modules.pop(request.module, None)
            runpy.run_module(request.module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(request.argv[0], run_name="__main__")
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
