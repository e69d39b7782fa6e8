"""`node card`, `node trust` and `node distrust`: the hospitals with which this one shares its noise.

A card has a hospital's identity key. The operator gets it from that hospital itself, and the ledger records it. In a
study, this hospital adds the share of noise of every listed hospital whose card it lacks, since the server may have
invented that one. The review says which cards are missing and what that costs.
"""

import math
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path

from dopafed_client.boundary.entries import Distrust, Trust, TrustedCard
from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import Card, public_identity
from dopafed_common.privacy.integers import shares
from dopafed_common.study.terms import Terms

_MAX_CARD = 2**14
_DOWNLOAD_TIMEOUT = 20
_FIX = "Ask that hospital to send what `dopafed node card` prints, as an attachment."
CHANGED, _NO_CARD = "CHANGED", "no card"


def own_card(home: NodeHome) -> Card:
    """Return this hospital's card."""
    return Card.sign(home.membership.hospital, home.identity)


def trust(home: NodeHome, sources: Sequence[str]) -> list[str]:
    """Trust all of these cards or none, and return a line for each."""
    cards = [(source, read_card(source)) for source in sources]
    lines, new = [], []
    with home.ledger() as ledger:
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
    """Stop trusting a hospital's card, and return a sentence that says so."""
    name = name.strip()
    with home.ledger() as ledger:
        ledger.record(Distrust.checked({"hospital": name}, "The hospital's name"))
    return f"{name} is no longer trusted. From the next round, this hospital adds that share of the noise itself."


def read_card(source: str) -> Card:
    """Return the card in a file or at an https address, with its signature checked."""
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
    """Fetch a card. urllib checks the site by the machine's authorities or SSL_CERT_FILE, and obeys https_proxy."""
    if not address.lower().startswith("https://"):
        raise UserError(f"{address} does not start with https://, so anybody on the way could swap the card.")
    try:
        with urllib.request.build_opener(_NoRedirects).open(address, timeout=_DOWNLOAD_TIMEOUT) as response:
            content: bytes = response.read(_MAX_CARD + 1)
    except urllib.error.HTTPError as error:
        error.close()
        words = f"{address} answers with status {error.code}."
        if 300 <= error.code < 400:
            words += " It redirects elsewhere. Give the final address, if that is the hospital's own too."
        raise UserError(words) from None
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"Could not fetch {address}: {str(error)!r:.200}. You can give the card as a file.") from None
    if len(content) > _MAX_CARD:
        raise UserError(f"{address} is too large to be a card. Give the address of the card's own file.")
    return content


def fingerprints(home: NodeHome, ledger: Ledger, terms: Terms) -> dict[str, str]:
    """Return, for each of a study's hospitals, how its identity key compares with the trusted cards."""
    trusted, own = ledger.trusted(), public_identity(home.identity)

    def mark(name: str, key: str) -> str:
        if key == own:
            return "this hospital"
        if key in trusted.values():
            return "trusted"
        return CHANGED if name in trusted else _NO_CARD

    return {name: mark(name, key) for name, key in terms.hospitals.items()}


def missing_cards(marks: dict[str, str], terms: Terms) -> str:
    """Say which cards are missing and what that costs, or nothing if none is."""
    missing = [name for name, mark in marks.items() if mark in (CHANGED, _NO_CARD)]
    if not missing:
        return ""
    colluders = terms.privacy.colluders
    factor = math.sqrt(shares(len(marks), colluders) / shares(len(marks) - len(missing), colluders))
    cost = "In a study with so few hospitals, that costs nothing."
    if factor > 1:
        cost = f"It therefore adds {factor:.2f} times its usual noise, which costs accuracy and no privacy."
    return (
        f"This hospital has no card for {', '.join(missing)}. {cost} Get each card from that hospital itself, never "
        "through the researcher, and run `dopafed node trust CARD`."
    )
