"""Signs that a patient is in a study under another id, or under none. They are only told to the officer.

To take those examples out unasked would let one patient's records decide whether another's are used.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pseudonyms import picture_hash
from dopafed_client.consent.census import counted_patients
from dopafed_client.consent.decisions import study_label
from dopafed_client.consent.reuse import hashes_of
from dopafed_client.consent.uses import Patients, files_by_patient
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.register import Excluded
from dopafed_common.errors import MOST_LISTED, UserError


def out_of_reach(home: NodeHome, ledger: Ledger, patients: Patients, named: Sequence[Excluded]) -> Iterator[str]:
    """The approved lists are already without the `named`."""
    key, pictures = patients.key, {picture for one in named for picture in one.pictures}
    counted = {name: counted_patients(home, name) for name in patients.datasets}
    without_ids = {name for name in counted if not counted[name] and ledger.datasets()[name].unit != "patient"}
    for digest, account in ledger.accounts().items():
        dataset, study = account.approval.dataset, study_label(account.approval.study, digest)
        with suppress(UserError):  # The officer has been told of a damaged list.
            files = home.file_list(account.approval)
            twins = {
                file.patient
                for file in (files.files if pictures else ())
                if file.patient and any(picture_hash(key, known) in pictures for known in hashes_of(file))
            }
            found = files_by_patient(files, key)
            without_ids |= {dataset} & counted.keys() if None in found else set()
            if twins:
                others = ", ".join(map(repr, sorted(twins)[:MOST_LISTED]))
                yield (
                    f"The study {study} has the same pictures under {others}, who are NOT excluded. If those are the "
                    "same patients, exclude those ids too."
                )
            elif (
                not account.closed
                and counted.get(dataset)
                and found.keys() - {None} - counted[dataset]
                and any(digest not in one.studies for one in named)
            ):
                yield (
                    f"The open study {study} has ids that {dataset} no longer has. If a patient had another id when "
                    "it was approved, they are still in it, so exclude that id too."
                )
    for name in sorted(without_ids):
        yield (
            f"{name} has examples with no patient id, which no exclusion reaches. If any are these patients', delete "
            "those files and restart the node."
        )
