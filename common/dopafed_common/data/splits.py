"""A test split for data that has none. It depends only on each patient's own records and the seed."""

from dataclasses import replace

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.data.inspection import all_readable, inspect
from dopafed_common.data.listing import Listing
from dopafed_common.data.per import PER
from dopafed_common.privacy.assignment import draw

TEST_SHARE = 0.2


def seeded_draw(seed: int, purpose: str, identity: str) -> float:
    """A number in [0, 1) that is fixed for one patient."""
    return draw(f"{seed} {purpose}".encode(), identity)


def with_splits(listing: Listing, seed: int, ct_window: CtWindow | None = None) -> Listing:
    """The data's own splits, or else a fifth of the patients held out. Without ids, equal pictures stay together."""
    if listing.has_splits:
        return listing
    identities = [str(record.patient) for record in listing.records]
    if not listing.has_patients:
        sources = [record.path for record in listing.records]
        identities = [one.pixels for one in all_readable(inspect(sources, ct_window, per=PER[listing.per]))]
    records = [
        replace(record, split="test" if seeded_draw(seed, "split", identity) < TEST_SHARE else "train")
        for record, identity in zip(listing.records, identities, strict=True)
    ]
    return listing.with_own_splits(records)
