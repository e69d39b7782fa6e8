"""A real Orthanc, from Debian's orthanc and orthanc-dicomweb.

It cannot be told to listen on loopback alone, so it and the test run in a network namespace that has nothing else.
"""

import ctypes
import datetime
import fcntl
import io
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress

import pydicom
import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from programs import eventually

PROGRAM = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin")
needs_orthanc = pytest.mark.skipif(
    not (sys.platform == "linux" and os.geteuid() == 0 and PROGRAM and shutil.which("dciodvfy")),
    reason="needs root, orthanc, orthanc-dicomweb and dicom3tools",
)
USER, PASSWORD, MOVE_PORT = "research", "pa55 wörd", 11113
_CLONE_NEWNET, _SET_FLAGS, _UP = 0x40000000, 0x8914, 1


@contextmanager
def only_loopback():
    """This thread, and the threads and programs that it starts, are in a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


def write_certificates(folder):
    """A hospital's authority is ca.pem. A certificate for localhost is host.crt and host.key, or host.pem."""
    now, pem = datetime.datetime.now(datetime.UTC), serialization.Encoding.PEM
    authority, key = (rsa.generate_private_key(65537, 2048) for _ in range(2))

    def issued(name, own, *extensions):
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={one}") for one in (name, "Hospital CA"))
        day, serial = datetime.timedelta(1), x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, subject, own.public_key(), serial, now - day, now + day)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
        for extension in (*extensions, signer, x509.SubjectKeyIdentifier.from_public_key(own.public_key())):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority, hashes.SHA256()).public_bytes(pem)

    signs = x509.KeyUsage(*[False] * 5, True, True, False, False)
    (folder / "ca.pem").write_bytes(issued("Hospital CA", authority, x509.BasicConstraints(True, 0), signs))
    certificate = issued("localhost", key, x509.SubjectAlternativeName([x509.DNSName("localhost")]))
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    for name, content in (("host.crt", certificate), ("host.key", secret), ("host.pem", secret + certificate)):
        (folder / name).write_bytes(content)


class Orthanc:
    def __init__(self, folder, has_tls):
        self.folder, ending, self.port = folder, "s" * has_tls, 8042 + has_tls
        self._rest = f"http://localhost:{self.port}"
        self.web, self.dimse = f"{self._rest}/dicom-web", f"dicom{ending}://localhost:{self.port - 3800}/ARCHIVE"
        self._session = requests.Session()
        self._session.trust_env, self._session.auth = False, (USER.encode(), PASSWORD.encode())

    def call(self, method, path, **options):
        reply = self._session.request(method, self._rest + path, timeout=60, **options)
        reply.raise_for_status()
        return reply

    def take(self, paths):
        return [self.call("POST", "/instances", data=path.read_bytes()).json() for path in paths]

    def instances(self, **query):
        found = self.call("POST", "/tools/find", json={"Level": "Instance", "Query": query}).json()
        return [pydicom.dcmread(io.BytesIO(self.call("GET", f"/instances/{one}/file").content)) for one in found]


@contextmanager
def running_orthanc(folder, has_tls=False):
    """With TLS, it asks for a certificate over DICOM, and for a password over HTTP. It crashes on HTTPS."""
    orthanc = Orthanc(folder, has_tls)
    settings = {
        "StorageDirectory": str(folder / "db"),
        "IndexDirectory": str(folder / "db"),
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "SyncStorageArea": False,
        "HttpPort": orthanc.port,
        "DicomPort": orthanc.port - 3800,
        "DicomAet": "ARCHIVE",
        "DicomCheckCalledAet": True,
        "DicomModalities": {"node": {"AET": "DOPAFED", "Host": "localhost", "Port": MOVE_PORT, "UseDicomTls": has_tls}},
        "AuthenticationEnabled": has_tls,
        "RegisteredUsers": {USER: PASSWORD},
    }
    if has_tls:
        write_certificates(folder)
        files = {"DicomTlsCertificate": "host.crt", "DicomTlsPrivateKey": "host.key"}
        files["DicomTlsTrustedCertificates"] = "ca.pem"
        settings |= {"DicomTlsEnabled": True} | {key: str(folder / files[key]) for key in files}
    (folder / "orthanc.json").write_text(json.dumps(settings, ensure_ascii=False))
    with (folder / "orthanc.log").open("w") as log:
        process = subprocess.Popen([PROGRAM, folder / "orthanc.json"], stdout=log, stderr=log)

    def is_up():
        assert process.poll() is None, (folder / "orthanc.log").read_text()
        with suppress(requests.ConnectionError):
            return orthanc.call("GET", "/system")

    try:
        eventually(is_up, 120)
        yield orthanc
    finally:
        process.kill()
        process.wait()


def faults_in(instance, folder):
    """What dciodvfy calls errors."""
    instance.save_as(path := folder / "checked.dcm")
    printed = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
    assert "Segmentation" in printed or "ComprehensiveSR" in printed, printed
    return [line for line in printed.splitlines() if line.startswith("Error")]
