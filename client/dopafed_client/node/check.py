"""`node check`: everything that a node needs, tried one by one. Only a request for the server's time leaves."""

import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from dopafed_client.boundary.entries import Dataset
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.catalogue.patients import require_records
from dopafed_client.catalogue.stored import read_catalogue
from dopafed_client.home.credentials import REJOIN, Credentials, is_no_answer, is_refusal, proxy_for, reason, route_to
from dopafed_client.home.folder import PATIENT_KEY, NodeHome, network_disk
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Mask
from dopafed_common.errors import UserError, listed
from dopafed_common.identity.certificates import ip_of, split_address
from dopafed_common.inputs.backbones.files import kept_backbones, pinned_backbone
from dopafed_common.wire.frames import CHECK

_TIMEOUT = 10
_CLOCK_TOLERANCE = 300
_ROOM = 2**29


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    subject: str
    passed: bool | None
    """None if it could not be tried."""
    words: str


class _NoAnswer(UserError):
    """No server answers, at a time when none has to."""


def is_between_studies(home: NodeHome) -> bool:
    """Return whether the ledger can be read and has no open study."""
    with suppress(UserError), home.ledger() as ledger:
        return all(account.closed for account in ledger.accounts().values())
    return False


def check_connection(credentials: Credentials, *, between_studies: bool = False) -> Iterator[Finding]:
    """Try each step of a connection, up to the first that fails. With `between_studies`, no server has to answer."""
    checks = _ConnectionChecks(credentials, between_studies)
    why_not = None
    for subject, step in (("DNS", checks.dns), ("Proxy", checks.proxy), ("TLS", checks.tls), ("Clock", checks.clock)):
        if why_not:
            yield Finding(subject, None, why_not)
            continue
        finding = _tried(subject, step)
        if finding.passed is None:
            why_not = "It needs the server."
        elif not finding.passed:
            why_not = "Fix the failure above first."
        yield finding


def check_machine(home: NodeHome) -> Iterator[Finding]:
    """Try the node's disk, ledger, keys, backbones and data."""
    yield _tried("Disk", lambda: _disk(home))
    yield _tried("Ledger", lambda: _ledger(home))
    yield _tried("Keys", lambda: _keys(home))
    yield _tried("Backbone", lambda: _backbones(home))
    yield _tried("Data", lambda: _data(home))


def _tried(subject: str, step: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, step())
    except _NoAnswer as error:
        return Finding(subject, None, str(error))
    except (UserError, OSError) as error:
        return Finding(subject, False, str(error))


class _ConnectionChecks:
    """The steps of a connection. Each returns its finding in words, or raises UserError."""

    def __init__(self, credentials: Credentials, between_studies: bool) -> None:
        self._credentials = credentials
        self._between_studies = between_studies
        self._ahead = 0.0

    def _first_hop(self) -> tuple[str, int]:
        return split_address(route_to(self._credentials.address)[0])

    def dns(self) -> str:
        host, port = self._first_hop()
        if ip_of(host):
            return f"{host} needs no lookup."
        try:
            return f"{host} is {socket.getaddrinfo(host, port)[0][4][0]}."
        except OSError as error:
            fix = "Ask IT to resolve it, or set https_proxy if you have one."
            if proxy_for(self._credentials.address):
                fix = "Check https_proxy."
            raise UserError(f"The name {host} is not known here ({error.strerror}). {fix}") from None

    def proxy(self) -> str:
        if proxy_for(self._credentials.address) is None:
            return "None is used for this address."
        host, port = self._first_hop()
        try:
            socket.create_connection((host, port), _TIMEOUT).close()
        except OSError as error:
            raise UserError(
                f"The proxy {host}:{port} does not answer ({error}). Correct https_proxy or no_proxy."
            ) from None
        return f"{host}:{port} answers."

    def tls(self) -> str:
        address = self._credentials.address
        out_of_date = self._credentials.out_of_date()
        try:
            answer = self._credentials.call(CHECK, b"", _TIMEOUT)
        except grpc.RpcError as error:
            if is_refusal(error):
                raise UserError(f"The server refuses this node: {reason(error)} {REJOIN}") from None
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise UserError(f"The server answers, but cannot take this node now: {reason(error)}") from None
            if out_of_date:
                raise UserError(f"No connection. {out_of_date} ({reason(error)})") from None
            way = "the proxy allows CONNECT to" if proxy_for(address) else "the firewall allows outbound TCP to"
            if self._between_studies and is_no_answer(error):
                raise _NoAnswer(
                    f"No server answers, which is usual between studies. If it should, check that {way} {address}."
                ) from None
            raise UserError(
                f"No connection. Check that the server is running, and that {way} {address}. ({reason(error)})"
            ) from None
        self._ahead = time.time() - int.from_bytes(answer[:8])
        return f"{address} and this node accept each other's certificates."

    def clock(self) -> str:
        if abs(self._ahead) > _CLOCK_TOLERANCE:
            side = "ahead of" if self._ahead > 0 else "behind"
            raise UserError(
                f"This machine is {abs(self._ahead) / 60:,.0f} minutes {side} the server. Turn on time synchronisation "
                "where the clock is wrong: certificates and the ledger's times depend on it."
            )
        return "It agrees with the server's."


def _disk(home: NodeHome) -> str:
    problem = network_disk(home.folder)
    if problem:
        raise UserError(problem)
    free = shutil.disk_usage(home.folder).free
    if free < _ROOM:
        raise UserError(f"Only {free / 1e6:,.0f} MB are free in {home.folder}. Make room for {_ROOM / 1e6:,.0f} MB.")
    return f"{free / 1e9:,.1f} GB are free."


def _ledger(home: NodeHome) -> str:
    with home.ledger() as ledger:
        length, _ = ledger.head()
        try:
            ledger.require_writable()
        except UserError as error:
            raise UserError(
                f"{error} Nothing is released until this user can write {home.folder} and the files in it."
            ) from None
        for account in ledger.accounts().values():
            if not account.closed:
                home.file_list(account.approval)
        require_records(home, ledger)
    return f"Its {length:,} entries are intact, and it can be written."


def _keys(home: NodeHome) -> str:
    home.patient_key()  # The identity key was checked when the home was opened.
    return f"The identity key and {PATIENT_KEY} are intact."


def _backbones(home: NodeHome) -> str:
    """Fetch and check the backbones of approved studies. A mere proposal must not make the node download one."""
    with home.ledger() as ledger:
        accounts = ledger.accounts()
    words, kept = set(), kept_backbones(home.backbones)
    for study in home.proposals():
        account, pin = accounts.get(study.digest), study.terms.model.pin
        if pin is None or (account and account.closed):
            continue
        if account or pin.sha256 in kept:
            pinned_backbone(pin, home.backbones)
            words.add(f"{pin.name} is here.")
        else:
            words.add(f"Approval will fetch {pin.name}; without internet, see `dopafed node backbone`.")
    return " ".join(sorted(words)) or "No open study needs one."


def _data(home: NodeHome) -> str:
    with home.ledger() as ledger:
        if not ledger.datasets():
            raise UserError("There is no dataset. Add one with: dopafed node add NAME DATA --epsilon-cap E")
        return " ".join(_compared_with_catalogue(home, ledger, dataset) for dataset in ledger.datasets().values())


def _compared_with_catalogue(home: NodeHome, ledger: Ledger, dataset: Dataset) -> str:
    name, path = dataset.name, Path(dataset.path)
    fix = "Mount its disk, put the files back, or follow them with `dopafed node move`. Its studies wait until then."
    if not path.exists():
        raise UserError(f"The dataset {name} is absent: there is nothing at {path}. {fix}")
    images = read_catalogue(home, ledger, name)
    files = {file.path: file.sha256 for image in images for file in (Mask(image.path, image.sha256), *image.masks)}
    problems = []
    for file, sha256 in files.items():
        try:
            if content_hash(Path(file)) != sha256:
                problems.append(f"{file} has changed.")
        except ImageError as error:
            problems.append(str(error))
    if problems and not any(map(os.path.exists, files)) and len(problems) == len(files):
        raise UserError(f"The dataset {name} has been emptied: no image of {path} is there. {fix}")
    if problems:
        heading = f"Studies skip these files of {name}. Put them back, or run `dopafed node update {name}`:"
        raise listed(heading, problems)
    return f"{name} has {len(images):,} readable images."
