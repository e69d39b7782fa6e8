"""Which of a study's hospitals this one has a card for, and what the missing cards cost."""

import math

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.home.folder import NodeHome
from dopafed_common.identity.keys import public_identity
from dopafed_common.privacy.integers import shares
from dopafed_common.study.terms import Terms

CHANGED, _NO_CARD = "CHANGED", "no card"


def fingerprints(home: NodeHome, ledger: Ledger, terms: Terms) -> dict[str, str]:
    """For each of the study's hospitals, how its identity key compares with the trusted cards."""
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
    cost = (
        f"It therefore adds {factor:.2f} times its usual noise, which costs accuracy and no privacy."
        if factor > 1
        else "In a study with so few hospitals, that costs nothing."
    )
    return (
        f"This hospital has no card for {', '.join(missing)}. {cost} Get each card from that hospital itself, never "
        "through the researcher, and run `dopafed node trust CARD`."
    )
