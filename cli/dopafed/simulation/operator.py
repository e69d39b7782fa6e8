"""A stand-in for a hospital's operator. Only a simulation and a trial have one, and their server has all the data."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_client.consent.approval import approve_at_once
from dopafed_client.consent.cards import trust
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.consent.identity import Overruling
from dopafed_client.home.folder import FOLDER, IDENTITY_KEY, NodeHome
from dopafed_client.home.key_files import read_identity_key
from dopafed_common.data.listing import Listing
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.identity.cards import Card
from dopafed_common.storage import private_folder
from dopafed_common.study.plan import PrivacyPlan

_DATASET = "share"
_CARDS = "cards"


def hand_out_cards(homes: Sequence[Path]) -> None:
    """Make the identity key of each home, which is named after its hospital, and give every home all the cards."""
    for owner in homes:
        identity = read_identity_key(private_folder(owner / FOLDER) / IDENTITY_KEY, may_make=True)
        card = Card.sign(owner.name, identity).encoded()
        for home in homes:
            (home / _CARDS).mkdir(exist_ok=True)
            (home / _CARDS / f"{owner.name}.card").write_bytes(card)


def trust_cards(home: NodeHome) -> None:
    trust(home, sorted(map(str, (home.folder.parent / _CARDS).glob("*.card"))))


def add_share(
    home: NodeHome, listing: Listing, privacy: PrivacyPlan, accept_ids: str | None, reading: Reading = AS_FOUND
) -> None:
    """The cap is just enough for the one study."""
    add_dataset(
        home,
        _DATASET,
        listing,
        epsilon_cap=privacy.epsilon,
        delta_cap=privacy.delta,
        unit=privacy.unit,
        colluders=privacy.colluders,
        plain_sums=True,
        reading=reading,
        overruling=Overruling(accept_ids),
    )


def approve_unreviewed(home: NodeHome) -> str | None:
    """Approve the newest proposal, if there is one, and return its name."""
    proposals = home.proposals()
    if not proposals:
        return None
    approve_at_once(home, proposals[-1].digest, _DATASET)
    return proposals[-1].terms.name
