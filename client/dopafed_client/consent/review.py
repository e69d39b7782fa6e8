"""Studies and spending in words, for the operator."""

from contextlib import closing

from dopafed_client.consent.approval import charge
from dopafed_client.consent.ledger import Account, Ledger
from dopafed_client.node.home import NodeHome
from dopafed_common.errors import UserError
from dopafed_common.study.describe import describe
from dopafed_common.study.frozen import Study


def review(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        sections = [_review_one(study, ledger) for study in home.proposals()]
    return "\n\n".join(sections) or "No study has been proposed. Proposals arrive while `dopafed node run` is running."


def _review_one(study: Study, ledger: Ledger) -> str:
    terms = study.terms
    account = ledger.accounts().get(study.digest)
    if account and account.is_charged:
        return f"Study {terms.name}: {_state(account)}\nDigest {study.digest}"
    lines = [f"Study {terms.name}: waiting for approval", f"Digest {study.digest}", ""]
    try:
        lines += describe(terms)
    except UserError as error:
        return "\n".join([*lines, str(error)])
    lines += ["", "Hospitals and their identity keys", *(f"  {key}  {name}" for name, key in terms.hospitals.items())]
    lines += ["", "Cost to this node's datasets"]
    for dataset in ledger.datasets().values():
        try:
            cost = charge(terms, dataset)
        except UserError as error:
            lines.append(f"  {dataset.name}: {error}")
        else:
            epsilon, delta = map(float, ledger.remaining(dataset.name))
            lines.append(
                f"  {dataset.name}: ε = {cost:g} of the {epsilon:g} left, δ = {terms.privacy.delta:g} of the {delta:g}"
            )
    lines += [
        "",
        "Confirm the digest with every listed hospital, outside dopafed. One that has not confirmed it may be the",
        "server's invention, and counts as a colluder. Then:",
        f"  dopafed node approve {study.digest}",
    ]
    return "\n".join(lines)


def spending(home: NodeHome) -> str:
    with closing(home.ledger()) as ledger:
        lines = []
        for dataset in ledger.datasets().values():
            epsilon, delta = map(float, ledger.remaining(dataset.name))
            lines += [
                f"Dataset {dataset.name}, by {dataset.unit}, colluders = {dataset.colluders}",
                f"  Left: ε = {epsilon:g} of {dataset.epsilon_cap:g}, δ = {delta:g} of {dataset.delta_cap:g}",
            ]
            for digest, account in ledger.accounts().items():
                if account.approval.dataset == dataset.name:
                    cost = account.approval.epsilon if account.is_charged else 0
                    lines.append(f"  Study {account.approval.study} ({digest[:12]}): ε = {cost:g}, {_state(account)}")
        length, head = ledger.head()
    return "\n".join([*lines, f"The chain of {length} entries is intact. Its last hash is {head}"])


def _state(account: Account) -> str:
    planned = sum(stage.rounds for stage in account.approval.stages)
    return f"{account.closed or 'approved'}, {account.releases} of {planned} releases sent"
