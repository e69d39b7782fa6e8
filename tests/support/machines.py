"""Machines of the tests' own, as network namespaces that reach only each other."""

import ctypes
import os
import secrets
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

SERVER_IP = "10.44.0.1"
_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def enter(namespace):
    """Move a new process into the namespace, as `ip netns exec` does, with its folder's file as /etc/hosts."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{namespace}") as handle:
        if libc.setns(handle.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace}")
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    subprocess.run(["mount", "--bind", "hosts", "/etc/hosts"], check=True)


class Machine:
    """It has a folder, a home and an /etc/hosts of its own. Without a namespace, it is on this machine's loopback."""

    def __init__(self, folder, namespace=None):
        folder.mkdir()
        self.folder, self.namespace, self.log = folder, namespace, folder / "services.log"
        self.log.touch()
        self.resolve(None, None)

    def resolve(self, name, address):
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + (f"{address} {name}\n" if name else ""))

    def _launch(self, command):
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment["DOPAFED_HOME"] = str(self.folder / "home")
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        settings = {"args": shlex.split(command), "env": environment, "cwd": self.folder}
        if self.namespace:
            settings["preexec_fn"] = partial(enter, self.namespace)
        return settings

    def run(self, command, status=0):
        done = subprocess.run(**self._launch(command), capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + (done.stderr if status else "")

    @contextmanager
    def service(self, command):
        with self.log.open("a") as log:
            process = subprocess.Popen(**self._launch(command), stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def unplug(self):
        """Its packets vanish, and neither end is told."""
        ip("-n", self.hub, "link", "set", self.port, "nomaster")

    def plug(self):
        ip("-n", self.hub, "link", "set", self.port, "master", "switch")


@contextmanager
def network(folder, names):
    """The first machine is the server. The switch is in its namespace."""
    prefix, machines = f"dopafed-{secrets.token_hex(3)}", []
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", namespace := f"{prefix}-{name}")
            stack.callback(ip, "netns", "delete", namespace)
            ip("-n", namespace, "link", "set", "lo", "up")
            machines.append(Machine(folder / name, namespace))
        hub = machines[0].namespace
        ip("-n", hub, "link", "add", "switch", "up", "type", "bridge")
        ip("-n", hub, "address", "add", f"{SERVER_IP}/24", "dev", "switch")
        for number, machine in enumerate(machines[1:], 2):
            machine.hub, machine.port = hub, f"port{number}"
            ip("-n", hub, "link", "add", machine.port, "up", "type", "veth", "peer", "eth0", "netns", machine.namespace)
            ip("-n", machine.namespace, "address", "add", f"10.44.0.{number}/24", "dev", "eth0")
            ip("-n", machine.namespace, "link", "set", "eth0", "up")
            machine.plug()
        yield machines
