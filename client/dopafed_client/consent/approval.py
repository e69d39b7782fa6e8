"""The operator's decisions: adding a dataset, approving a study and withdrawing from one."""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from dopafed_client.consent.entries import Approval, Closing, Dataset
from dopafed_client.consent.file_list import freeze_files
from dopafed_client.consent.ledger import Account, Ledger
from dopafed_client.consent.peers import CHANGED, fingerprints
from dopafed_client.consent.reuse import refuse_reuse
from dopafed_client.node.home import NodeHome
from dopafed_common.data.files import content_hash
from dopafed_common.data.listing import read_listing
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.data.records import Listing
from dopafed_common.errors import UserError
from dopafed_common.models.backbone_files import pinned_backbone
from dopafed_common.models.spec import HeadSpec, TunedSpec
from dopafed_common.privacy.accounting import round_up
from dopafed_common.progress import Progress, silent
from dopafed_common.storage import write_whole
from dopafed_common.study.frozen import Terms
from dopafed_common.study.guarantee import epsilon_against, guarantee
from dopafed_common.wire.messages import Refused


def add_dataset(
    home: NodeHome,
    name: str,
    listing: Listing,
    *,
    epsilon_cap: float,
    delta_cap: float,
    unit: str | None,
    colluders: int,
    reading: Reading = AS_FOUND,
) -> Dataset:
    if unit == "patient" and not listing.has_patients:
        raise UserError(
            f"A cap by patient needs patient ids, and {listing.source} has none. Add a 'patient' column, or use "
            "--patient-column or --patient-pattern."
        )
    values = {
        "name": name,
        "path": str(listing.source.parent.resolve() / listing.source.name),
        "epsilon_cap": epsilon_cap,
        "delta_cap": delta_cap,
        "unit": unit or ("patient" if listing.has_patients else "image"),
        "colluders": colluders,
        "reading": reading,
    }
    dataset = Dataset.checked(values, "The dataset")
    with closing(home.ledger()) as ledger:
        if ledger.policy().patient_ids and dataset.unit != "patient":
            raise UserError("This node's policy requires patient ids, and a cap by patient. Add a 'patient' column.")
        ledger.check(dataset)
        refuse_reuse(home, ledger, name, lambda: ((str(r.path), content_hash(r.path)) for r in listing.records))
        ledger.record(dataset)
    return dataset


def charge(terms: Terms, dataset: Dataset) -> float:
    """A study's ε in the cap's terms: at the cap's unit, and against the cap's number of colluders."""
    stated = guarantee(terms)
    if (dataset.unit, stated.unit) == ("patient", "image"):
        raise UserError(
            f"The cap of {dataset.name!r} is by patient, and this study protects only single images. "
            'Ask the researcher for a study with unit = "patient".'
        )
    if (dataset.unit, dataset.colluders) == (stated.unit, stated.colluders):
        return stated.epsilon
    # Taking away one image changes its patient's vector, which can move a sum twice as far as removing the patient.
    changed = epsilon_against(terms, dataset.colluders, replace=True) if dataset.unit != stated.unit else 0
    return round_up(max(changed, epsilon_against(terms, dataset.colluders)))


def approve(
    home: NodeHome,
    digest: str,
    dataset_name: str | None,
    *,
    changed_keys: bool = False,
    aliases: Mapping[str, str] | None = None,
    progress: Progress = silent,
) -> Approval:
    """`aliases` come on top of the dataset's, for this study alone."""
    with home.approving, closing(home.ledger()) as ledger:
        study = home.proposal(digest)
        terms = study.terms
        changed = [name for name, mark in fingerprints(home, ledger, terms).items() if mark == CHANGED]
        if changed and not changed_keys:
            raise UserError(
                f"The fingerprint of {', '.join(changed)} has changed since you confirmed it. Ask that hospital, and "
                "not the server, why. If it confirms this study's digest, approve again with --changed-keys."
            )
        dataset = chosen_dataset(ledger, dataset_name)
        cost = charge(terms, dataset)
        reading, multi_label = dataset.reading.with_aliases(aliases or {}), terms.model.multi_label
        listing = read_listing(Path(dataset.path), reading, classes=terms.classes, multi_label=multi_label)
        frozen = freeze_files(listing, terms, home.patient_key(), progress)
        refuse_reuse(
            home, ledger, dataset.name, lambda: ((f.path, h) for f in frozen.files for h in (f.sha256, f.pixels) if h)
        )
        files = frozen.encoded()
        approval = Approval(
            digest=study.digest,
            study=terms.name,
            dataset=dataset.name,
            files=hashlib.sha256(files).hexdigest(),
            epsilon=cost,
            privacy=terms.privacy,
            hospitals=len(terms.hospitals),
            stages=terms.stages,
        )
        ledger.check(approval)
        if isinstance(terms.model, HeadSpec):
            pinned_backbone(terms.model.backbone, home.backbones)
        elif isinstance(terms.model, TunedSpec):
            from dopafed_common.models.networks import fit_network  # The other commands need no torch.

            fit_network(terms.model, len(terms.classes), home.backbones)
        write_whole(home.file_list_path(approval.files), files, private=True)
        ledger.record(approval)
    return approval


def withdraw(home: NodeHome, digest: str) -> Account:
    study = home.proposal(digest)
    with closing(home.ledger()) as ledger:
        try:
            ledger.record(Closing(digest=study.digest, reason="withdrawn"))
        except Refused as refused:
            raise UserError(f"There is nothing to withdraw from: that study is {refused}.") from None
        shutil.rmtree(home.pool_folder(study.digest), ignore_errors=True)
        return ledger.accounts()[study.digest]


def chosen_dataset(ledger: Ledger, name: str | None) -> Dataset:
    datasets = ledger.datasets()
    if not datasets:
        raise UserError("This node has no dataset. Add one with: dopafed node add NAME DATA --epsilon-cap E")
    if name is None and len(datasets) == 1:
        (name,) = datasets
    if name not in datasets:
        raise UserError(f"Choose one of this node's datasets with --dataset: {', '.join(datasets)}.")
    return datasets[name]
