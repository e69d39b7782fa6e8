"""`node review`: what a proposed study would mean for this hospital, in plain words."""

import textwrap
from contextlib import closing
from importlib.resources import files

from dopafed_client.boundary.ledger import Account, Ledger
from dopafed_client.consent.allowance import quoted
from dopafed_client.consent.approval import not_offered
from dopafed_client.consent.charges import quotes
from dopafed_client.consent.peers import CHANGED, fingerprints
from dopafed_client.consent.statement import state_of
from dopafed_client.home.folder import NodeHome
from dopafed_common.errors import UserError
from dopafed_common.study.describe import describe
from dopafed_common.study.terms import Study, Terms


def review(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        accounts = ledger.accounts()
        sections = [_section(home, digest, ledger, accounts.get(digest)) for digest in home.proposal_digests()]
    return "\n\n".join(sections) or "No study has been proposed. Proposals arrive while `dopafed node run` is running."


def _section(home: NodeHome, digest: str, ledger: Ledger, account: Account | None) -> str:
    """The server wrote the proposal, and whatever is wrong with it must not hide the others."""
    charged = account is not None and account.is_charged
    heading = "A proposal that cannot be reviewed"
    if account and charged:
        heading = f"Study {account.approval.study}: {state_of(account)}"
    lines = [heading, f"Digest {digest}"]
    try:
        study = home.proposal(digest)
        if not charged:
            return _waiting(home, study, ledger)
    except UserError as error:
        lines.append(str(error))
    except Exception as error:
        lines.append(f"dopafed failed on it ({error!r:.200}). Do not approve it, and tell the researcher.")
    return "\n".join(lines)


def _waiting(home: NodeHome, study: Study, ledger: Ledger) -> str:
    terms = study.terms
    lines = [f"Study {terms.name}: waiting for approval", f"Digest {study.digest}", ""]
    try:
        lines += describe(terms)
    except UserError as error:
        return "\n".join([*lines, str(error)])
    lines += ["", *_who_sees_what(terms), "", "What ε does not cover", *_limits()]
    try:
        marks, damage = fingerprints(home, ledger, terms), None
    except UserError as error:  # The confirmed fingerprints are read from the approved studies, which may be damaged.
        marks, damage = dict.fromkeys(terms.hospitals, "not compared"), str(error)
    lines += ["", "Hospitals and their fingerprints"]
    lines += [f"  {key}  {name} ({marks[name]})" for name, key in terms.hospitals.items()]
    lines += ["", "Cost to this node's datasets", *_costs(terms, ledger), ""]
    if objections := ledger.policy().objections(terms.privacy):
        return "\n".join([*lines, "This node's policy does not allow the study:", *(f"  {o}" for o in objections)])
    if damage:
        return "\n".join([*lines, f"It cannot be approved until an earlier study's file is mended. {damage}"])
    flag = ""
    if CHANGED in marks.values():
        flag = " --changed-keys"
        lines.append("A fingerprint has CHANGED since you confirmed it. Ask that hospital, and not the server, why.")
    lines += [
        "Confirm the digest with every listed hospital, outside dopafed. One that has not confirmed it may be the",
        "server's invention, and counts as a colluder. Nothing leaves until you run:",
        f"  dopafed node approve {study.digest}{flag}",
    ]
    return "\n".join(lines)


def _who_sees_what(terms: Terms) -> list[str]:
    colluders = terms.privacy.colluders
    assumed = (
        f"at most {colluders} of the other hospitals share{'s' * (colluders == 1)}" if colluders else "none shares"
    )
    return [
        "No image, label, patient id or file name leaves. The server sees the noisy totals. It and every hospital get",
        "what is made from them, the model and its scores, and may pass that on. What has left cannot be recalled.",
        f"The stated ε assumes that {assumed} what it knows with the server.",
    ]


def _limits() -> list[str]:
    """The report and the ledger's page show the same file."""
    text = (files("dopafed_common.results.pages") / "templates" / "limits.txt").read_text(encoding="utf-8")
    return [textwrap.fill(limit, 110, initial_indent="  - ", subsequent_indent="    ") for limit in text.split("\n\n")]


def _costs(terms: Terms, ledger: Ledger) -> list[str]:
    lines = []
    for dataset in ledger.datasets().values():
        try:
            lines.append(f"  {dataset.name}: {quoted(quotes(terms, ledger.caps(), dataset.name))}")
        except UserError as error:
            lines.append(f"  {dataset.name}: {error}")
        if terms.columns:
            lacking, offered = not_offered(terms, dataset.reading), ", ".join(dataset.reading.columns) or "no columns"
            lines.append(
                f"    It offers {offered}"
                + (f", and not {lacking}, unless you approve with --columns." if lacking else ".")
            )
    return lines or ["  There are none. Add one with: dopafed node add NAME DATA --epsilon-cap E"]
