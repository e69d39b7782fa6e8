"""`node review`: what a proposed study would mean for this hospital, in plain words."""

from contextlib import closing

from dopafed_client.consent.approval import charge
from dopafed_client.consent.ledger import Ledger
from dopafed_client.consent.peers import CHANGED, fingerprints
from dopafed_client.consent.statement import state_of
from dopafed_client.node.home import NodeHome
from dopafed_common.errors import UserError
from dopafed_common.study.describe import describe
from dopafed_common.study.frozen import Study, Terms


def review(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        sections = [_review_one(home, study, ledger) for study in home.proposals()]
    return "\n\n".join(sections) or "No study has been proposed. Proposals arrive while `dopafed node run` is running."


def _review_one(home: NodeHome, study: Study, ledger: Ledger) -> str:
    terms = study.terms
    account = ledger.accounts().get(study.digest)
    if account and account.is_charged:
        return f"Study {terms.name}: {state_of(account)}\nDigest {study.digest}"
    lines = [f"Study {terms.name}: waiting for approval", f"Digest {study.digest}", ""]
    try:
        lines += describe(terms)
    except UserError as error:
        return "\n".join([*lines, str(error)])
    marks = fingerprints(home, ledger, terms)
    lines += ["", *_who_sees_what(terms), "", "Hospitals and their fingerprints"]
    lines += [f"  {key}  {name} ({marks[name]})" for name, key in terms.hospitals.items()]
    lines += ["", "Cost to this node's datasets", *_costs(terms, ledger), ""]
    if objections := ledger.policy().objections(terms.privacy):
        return "\n".join([*lines, "This node's policy does not allow the study:", *(f"  {o}" for o in objections)])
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


def _costs(terms: Terms, ledger: Ledger) -> list[str]:
    lines = []
    for dataset in ledger.datasets().values():
        try:
            cost = charge(terms, dataset)
            epsilon, delta = ledger.left_after(dataset.name, cost, terms.privacy.delta)
        except UserError as error:
            lines.append(f"  {dataset.name}: {error}")
        else:
            lines.append(
                f"  {dataset.name}: ε = {cost:g} and δ = {terms.privacy.delta:g}, which would leave ε = {epsilon:g} "
                f"and δ = {delta:g} of its cap"
            )
    return lines or ["  There are none. Add one with: dopafed node add NAME DATA --epsilon-cap E"]
