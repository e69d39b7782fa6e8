"""From a PACS's address and the operator's options to a connection.

A secret comes from a file, the environment or a prompt, and never from a command line. No message repeats an address,
since somebody may have put a password in it.
"""

import getpass
import os
import ssl
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from dopafed_client.pacs.archive import Access, Archive, Login
from dopafed_client.pacs.dicomweb import DicomWeb
from dopafed_client.pacs.dimse import Dimse
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import ip_of

PASSWORD, TOKEN = "DOPAFED_PACS_PASSWORD", "DOPAFED_PACS_TOKEN"
_FORMS = "https://HOST/PATH for DICOMweb, or dicom://HOST:PORT/AE_TITLE or dicoms://HOST:PORT/AE_TITLE"


class _Scheme(NamedTuple):
    connect: Callable[[SplitResult, Access, Login, ssl.SSLContext | None], Archive]
    has_tls: bool


_SCHEMES = {
    "https": _Scheme(DicomWeb, has_tls=True),
    "http": _Scheme(DicomWeb, has_tls=False),
    "dicoms": _Scheme(Dimse, has_tls=True),
    "dicom": _Scheme(Dimse, has_tls=False),
}


def open_archive(url: str, access: Access) -> Archive:
    """Return the PACS at an address. Nothing is sent yet."""
    address = _parsed(url)
    scheme = _SCHEMES[address.scheme]
    if not 0 <= access.pause <= 3600:
        raise UserError("--pause should be between 0 and 3600 seconds.")
    if not scheme.has_tls and (access.ca_file or access.certificate or access.key):
        raise UserError("Certificates are for TLS. Start the address with https:// or dicoms://, or leave them out.")
    login = _login(access)
    ip = ip_of(str(address.hostname))
    is_exposed = not (scheme.has_tls or (ip.is_loopback if ip else address.hostname == "localhost"))
    if (login.password or login.token) and is_exposed and not access.unencrypted:
        raise UserError(
            "The password or token would cross the network unencrypted. Start the address with https:// or "
            "dicoms://, or accept that with --unencrypted."
        )
    return scheme.connect(address, access, login, _tls(access) if scheme.has_tls else None)


def _parsed(url: str) -> SplitResult:
    try:
        address = urlsplit(url.strip())
        is_sound = address.scheme in _SCHEMES and address.hostname and address.port != 0
    except ValueError:
        is_sound = False
    if "@" in url or "?" in url:
        raise UserError(
            "The PACS's address may have no @ and no ?, since every user of this machine can read a command line. "
            f"Give --user and put its password in {PASSWORD}, or put a token in {TOKEN}."
        )
    if not is_sound or address.fragment:
        raise UserError(f"The PACS's address should be {_FORMS}.")
    return address


def _login(access: Access) -> Login:
    if access.user and access.token_file:
        raise UserError("Give --user or --token-file, and not both.")
    if access.user:
        password = _secret(access.password_file, PASSWORD)
        if not password and sys.stdin.isatty():
            password = getpass.getpass(f"The password of {access.user}: ")
        if not password:
            raise UserError(f"--user needs a password. Give --password-file, or set {PASSWORD}.")
        return Login(access.user, password)
    if access.password_file:
        raise UserError("--password-file needs --user.")
    if not _secret(access.token_file, TOKEN):
        return Login()
    # The file is read for each request, so that another program can renew the token during a long pull.
    return Login(token=lambda: _token(access.token_file))


def _secret(file: Path | None, variable: str) -> str:
    if file is None:
        return os.environ.get(variable, "")
    lines = [line for line in read_text(file).split("\n") if line.strip()]
    if len(lines) != 1:
        raise UserError(f"{file} should have one line, with the secret and nothing else.")
    return lines[0]


def _token(file: Path | None) -> str:
    token = _secret(file, TOKEN).strip().removeprefix("Bearer ")
    if not (token.isascii() and token.isprintable()):
        raise UserError("The token has characters that no token has. Copy it again.")
    return token


def _tls(access: Access) -> ssl.SSLContext:
    """Return settings that check the PACS's certificate and name, against `ca_file` or the system's authorities."""
    if access.key and not access.certificate:
        raise UserError("--key needs --certificate.")
    for file in filter(None, (access.ca_file, access.certificate, access.key)):
        if not file.is_file():
            raise UserError(f"There is no file at {file}.")
    try:
        context = ssl.create_default_context(cafile=access.ca_file)
    except ssl.SSLError:
        raise UserError(f"{access.ca_file} has no certificate in PEM form. Export it again, as Base64.") from None
    try:
        if access.certificate:
            context.load_cert_chain(access.certificate, access.key, password="")
    except ssl.SSLError:
        raise UserError("--certificate and --key should be a pair in PEM form, and the key unencrypted.") from None
    return context
