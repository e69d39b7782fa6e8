"""What a Dask cluster costs beside embedding at the node, on the same cores.

    python bench/dask_cluster.py DATA_FOLDER/malaria [--examples 3000] [--unit patient]

The scheduler and a worker for each core are real processes, which talk TLS on loopback. Each time is that of embedding
the same approved examples into an empty cache, once the backbone is loaded. It is the lesser of two tries.
"""

import argparse
import datetime
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client, Security

from dopafed_client.boundary.cluster import OnCluster
from dopafed_client.boundary.embedding import Here, Readers
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.pacing import Capacity, Pacer
from dopafed_client.home.cluster import Cluster, connected
from dopafed_common.data.files import content_hash
from dopafed_common.data.listing import read_listing
from dopafed_common.data.parallel import CORES
from dopafed_common.display import silent
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose


def write_certificate(path: Path) -> None:
    """Write a key and its self-signed certificate, which every party of a cluster for trying out shares."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day, pem = x509.Name.from_rfc4514_string("CN=cluster"), datetime.timedelta(1), serialization.Encoding.PEM
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(
        key, hashes.SHA256()
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))


@contextmanager
def local_cluster(
    folder: Path, workers: Sequence[Mapping[str, str]]
) -> Iterator[tuple[Cluster, list[subprocess.Popen]]]:
    """Start a scheduler, and a worker with each of these environments. Give the cluster and the workers' processes."""
    pem = str(folder / "cluster.pem")
    write_certificate(Path(pem))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = Cluster(address=f"tls://127.0.0.1:{port}", ca_file=pem, certificate=pem, key=pem)
    options = ["--protocol", "tls", "--tls-ca-file", pem, "--tls-cert", pem, "--tls-key", pem, "--host", "127.0.0.1"]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "cluster.log").open("a"))

        def start(variables: Mapping[str, str], *arguments: str) -> subprocess.Popen:
            command = [sys.executable, "-m", "dask", *arguments, *options]
            process = subprocess.Popen(command, env=os.environ | dict(variables), stdout=log, stderr=log, cwd=folder)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        start({}, "scheduler", "--port", str(port))
        own = (
            "worker",
            cluster.address,
            "--nthreads",
            "1",
            "--no-nanny",
            "--memory-limit",
            "0",
            "--local-directory",
            ".",
        )
        processes = [start(variables, *own) for variables in workers]
        security = Security(tls_ca_file=pem, tls_client_cert=pem, tls_client_key=pem)
        with Client(cluster.address, security=security, timeout=200, set_as_default=False) as client:
            client.wait_for_workers(len(workers), 200)
        yield cluster, processes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--examples", type=int, default=3000)
    parser.add_argument("--unit", default="patient")
    arguments = parser.parse_args()
    records = read_listing(arguments.data).split("train")[: arguments.examples]
    files = [
        ApprovedFile(path=str(one.path), sha256=content_hash(one.path), label=0, patient=one.patient) for one in records
    ]
    plan = Plan().changed({"classes": ["a", "b"], "hospitals": list("abc"), "privacy.unit": arguments.unit})
    terms = propose(plan, {name: name * 64 for name in "abc"}, model_spec(plan, 0, Machine()), None).terms
    with (
        tempfile.TemporaryDirectory() as scratch,
        local_cluster(Path(scratch), [{"OMP_NUM_THREADS": "1"}] * CORES) as (cluster, _),
        connected(cluster, []) as client,
    ):
        cache, seconds = Path(scratch, "cache"), {}
        kinds, places = {"at the node": Here, "on the cluster": partial(OnCluster, client, set)}, []
        for name, kind in kinds.items():
            readers = Readers(terms.stages, terms, Machine(cache), Pacer(Capacity()))
            places.append((name, kind(readers, terms, Capacity()), *readers.sides[False].values()))
        for name, place, reader in places * 2:
            for path in cache.glob("*.sqlite*"):
                path.unlink()
            started = time.monotonic()
            assert not place.embed(FileList(files=files), reader, silent)
            seconds[name] = min(seconds.get(name, float("inf")), time.monotonic() - started)
    here, there = seconds.values()
    print(f"{len(files):,} examples took {here:.1f} s at the node, and {there / here:.2f} times that on the cluster.")


if __name__ == "__main__":
    main()
