"""The Dask cluster to which a node hands its embedding, if the operator has named one. It is kept in cluster.json."""

import os
import ssl
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator

from dopafed_client.home.folder import NodeFolder
from dopafed_common.errors import RunError, UserError
from dopafed_common.identity.certificates import split_address
from dopafed_common.schema import Document
from dopafed_common.storage import read_document, write_whole

if TYPE_CHECKING:
    from distributed import Client

_FILE = "cluster.json"
_TIMEOUT = 20
_OR_ALONE = "To embed on this machine, run `dopafed node cluster --off`."


def _over_tls(address: str) -> str:
    if not address.startswith("tls://"):
        raise ValueError("should be tls://HOST:PORT, since patients' features cross the network")
    split_address(address.removeprefix("tls://"))
    return address


class Cluster(Document):
    """A scheduler's address, and the absolute paths of the PEM files by which it and the node know each other."""

    format: Literal[1] = 1
    address: Annotated[str, AfterValidator(_over_tls)]
    ca_file: str
    certificate: str
    key: str


def cluster_of(home: NodeFolder) -> Cluster | None:
    """Return the node's cluster, or None if it embeds by itself."""
    path = home.folder / _FILE
    return read_document(Cluster, path, f"Name the cluster again. {_OR_ALONE}") if path.exists() else None


def keep_cluster(home: NodeFolder, cluster: Cluster | None) -> None:
    """Store the node's cluster, or forget it."""
    if cluster:
        write_whole(home.folder / _FILE, cluster.encoded(), private=True)
    else:
        (home.folder / _FILE).unlink(missing_ok=True)


@contextmanager
def connected(cluster: Cluster, datasets: Sequence[str]) -> "Iterator[Client]":
    """Give a client of a cluster whose workers each take one task at a time, and can all see these paths."""
    try:
        from distributed import Client, Security
    except ImportError:
        raise UserError(f"A cluster needs Dask. Run: pip install 'dopafed[cluster]'. {_OR_ALONE}") from None
    for file in (cluster.ca_file, cluster.certificate, cluster.key):
        if not Path(file).is_file():
            raise UserError(f"There is no file at {file}. {_OR_ALONE}")
    files = {"tls_ca_file": cluster.ca_file, "tls_client_cert": cluster.certificate, "tls_client_key": cluster.key}
    try:
        security = Security(require_encryption=True, **files)
        client = Client(cluster.address, security=security, timeout=_TIMEOUT, set_as_default=False)
    except (OSError, ssl.SSLError) as error:
        raise UserError(
            f"Cannot reach the scheduler at {cluster.address} ({error!s:.200}). Check that it runs, and that its "
            f"certificate and this node's are from the same authority. {_OR_ALONE}"
        ) from None
    with client:
        try:
            _require_fit(client, datasets)
            yield client
        except (CancelledError, ConnectionError) as error:
            raise RunError(f"The cluster has failed ({error!s:.200}). The same command resumes the work.") from None


def _require_fit(client: "Client", datasets: Sequence[str]) -> None:
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    if not workers:
        raise UserError(f"The cluster has no workers. Start some. {_OR_ALONE}")
    if any(worker["nthreads"] > 1 or worker["memory_limit"] for worker in workers):
        raise UserError(
            "A worker must run one task at a time, and never spill patients' features to its disk. Start the workers "
            "with --nthreads 1 --memory-limit 0."
        )
    for path in datasets:
        blind = [address for address, is_there in client.run(os.path.exists, path).items() if not is_there]
        if blind:
            raise UserError(f"The worker at {blind[0]} does not see {path}. Mount the data at the same path there.")
