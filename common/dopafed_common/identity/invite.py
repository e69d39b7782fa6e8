"""An invitation: a short-lived TLS credential that is good for one enrolment and nothing else."""

from typing import Literal

from dopafed_common.identity.address import Address
from dopafed_common.schema import Document, Name


class Invite(Document):
    format: Literal[1] = 1
    hospital: Name
    address: Address
    authority: str
    """The server's certificate authority, which is the only one that the hospital will trust."""
    certificate: str
    key: str
