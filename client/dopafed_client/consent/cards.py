"""`node card`, `node trust` and `node distrust`: the hospitals with which this one shares its noise."""

import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPException
from pathlib import Path

from dopafed_client.boundary.entries import Distrust, Trust, TrustedCard
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.identity.cards import Card
from dopafed_common.identity.keys import public_identity

_MAX_CARD = 2**14
_PATIENCE = 20
_FIX = "Ask that hospital to send what `dopafed node card` prints, as an attachment."


def own_card(home: NodeHome) -> Card:
    return Card.sign(home.membership.hospital, home.identity)


def trust(home: NodeHome, sources: Sequence[str]) -> list[str]:
    """Trust all of these cards or none, and return a line for each."""
    cards, lines, new = [(source, read_card(source)) for source in sources], [], []
    with closing(home.ledger()) as ledger:
        known = dict(ledger.trusted())
        for source, card in cards:
            name, key = card.hospital, card.fingerprint
            if key == public_identity(home.identity):
                lines.append(f"{source} is this hospital's own card.")
            elif name == home.membership.hospital:
                raise UserError(f"{source} has this hospital's name and another key. No card was trusted.")
            elif known.get(name) == key:
                lines.append(f"{name} is trusted already.")
            else:
                known[name] = key
                new.append(TrustedCard(hospital=name, fingerprint=key, source=source))
                lines.append(f"Trusted {name}, whose fingerprint is {key}")
        if new:
            ledger.record(Trust(cards=new))
    return lines


def distrust(home: NodeHome, name: str) -> str:
    with closing(home.ledger()) as ledger:
        ledger.record(Distrust.checked({"hospital": name.strip()}, "The hospital's name"))
    return (
        f"{name.strip()} is no longer trusted. From the next round, this hospital adds that share of the noise itself."
    )


def read_card(source: str) -> Card:
    if re.match("[A-Za-z]+://", source):
        content: bytes | str = _downloaded(source)
    elif Path(source).is_file():
        content = read_text(Path(source), _MAX_CARD)
    else:
        raise UserError(f"There is no card at {source}. Give a file, or an address that starts with https://.")
    try:
        card = Card.checked(content, f"The card {source}")
    except UserError as error:
        raise UserError(f"{error}\n{_FIX}") from None
    if not card.is_genuine():
        raise UserError(f"The card {source} has been altered: its signature does not fit. {_FIX}")
    return card


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The operator vouches for the address that they typed, and for no other."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _downloaded(address: str) -> bytes:
    if not address.lower().startswith("https://"):
        raise UserError(f"{address} does not start with https://, so anybody on the way could swap the card.")
    try:
        with urllib.request.build_opener(_NoRedirects).open(address, timeout=_PATIENCE) as response:
            content: bytes = response.read(_MAX_CARD + 1)
    except urllib.error.HTTPError as error:
        error.close()
        moved = " It redirects elsewhere. Give the final address, if that is the hospital's own too."
        raise UserError(f"{address} answers with status {error.code}.{moved * (300 <= error.code < 400)}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"Could not fetch {address}: {str(error)!r:.200}. You can give the card as a file.") from None
    if len(content) > _MAX_CARD:
        raise UserError(f"{address} is too large to be a card. Give the address of the card's own file.")
    return content
