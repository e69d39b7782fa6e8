"""`node review`: what a proposed study would mean for this hospital, in plain words first."""

import math
import textwrap
from dataclasses import dataclass, field

from dopafed_client.boundary.ledger import Ledger
from dopafed_client.boundary.pacing import MEGABYTE, Capacity
from dopafed_client.boundary.standing import CONFIRM_EXCLUSIONS
from dopafed_client.catalogue.selection import mismatch
from dopafed_client.catalogue.skipped import problems_of, skipped_of
from dopafed_client.consent.allowance import Allowance
from dopafed_client.consent.approval import not_offered
from dopafed_client.consent.cards import CHANGED, fingerprints, missing_cards
from dopafed_client.consent.charges import Quote
from dopafed_client.consent.datasets import NO_DATASET
from dopafed_client.consent.statement import charge_of, state_of, study_label, study_state
from dopafed_client.home.folder import NodeHome
from dopafed_common.data.column_values import own_unit
from dopafed_common.data.example_types import SLIDE
from dopafed_common.errors import MAX_LISTED, UserError
from dopafed_common.models.spec import SECONDS_A_PIXEL
from dopafed_common.reports.rendering import limits_of_the_guarantee
from dopafed_common.stages.table import STAGES
from dopafed_common.study.describe import describe
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.terms import Terms

_COSTS, _USES, _UNSTATED = "What it costs", "What it uses here", "not stated"
_WIDTH = 110


@dataclass
class Review:
    """What the officer is shown of one proposed study, as text or as a page."""

    digest: str
    heading: str = "A proposal that cannot be reviewed"
    obstacles: list[str] = field(default_factory=list)
    """Why it cannot be approved. They come before all else."""
    plain: dict[str, list[str]] = field(default_factory=dict)
    """Sentences, by the question that they answer."""
    details: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    hospitals: list[str] = field(default_factory=list)
    has_changed_keys: bool = False
    is_waiting: bool = False
    is_declined: bool = False

    @property
    def can_be_approved(self) -> bool:
        return (self.is_waiting or self.is_declined) and not self.obstacles


def review(home: NodeHome, digest: str | None = None) -> str:
    """Return the text of `node review`, for all proposals or for one.

    A study that has been decided is shown in full only if it is asked for by its digest.
    """
    digests = [home.proposal(digest).digest] if digest else home.proposal_digests()
    sections = [_as_text(review_of(home, one, in_full=bool(digest))) for one in digests]
    return "\n\n".join(sections) or "No study has been proposed. Proposals arrive while `dopafed node run` is running."


def review_of(home: NodeHome, digest: str, *, in_full: bool = True) -> Review:
    """Review one proposal, and mark it as read. Whatever is wrong with it becomes an obstacle, and raises nothing.

    The server wrote the proposal, and a bad one must not hide the others.
    """
    found = Review(digest)
    with home.ledger() as ledger:
        # A study that was withdrawn before its first round is not charged, and can be approved again.
        account = ledger.accounts().get(digest)
        is_charged = account is not None and account.is_charged
        if account and is_charged:
            found.heading = f"Study {account.approval.study}: {state_of(account)}"
        try:
            terms = home.proposal(digest).terms
            found.heading = f"Study {terms.name}: {study_state(ledger, digest)}"
            if not is_charged and home.is_withdrawn(digest):
                found.heading = f"Study {terms.name}: withdrawn by its researcher"
            elif not is_charged:
                found.is_declined = digest in ledger.declined()
                found.is_waiting = not found.is_declined
            if found.is_waiting or in_full:
                _fill(found, home, ledger, terms, is_charged)
        except UserError as error:
            found.obstacles.append(str(error))
        except Exception as error:
            found.heading = Review.heading
            found.obstacles.append(
                f"dopafed failed on it ({error!r:.200}). Do not approve it, and tell the researcher."
            )
    home.mark_read(digest)
    return found


def _fill(found: Review, home: NodeHome, ledger: Ledger, terms: Terms, is_charged: bool) -> None:
    if not is_charged:
        terms.require_runnable()
    details, about, unit = describe(terms), terms.about, terms.privacy.unit
    account = ledger.accounts()[found.digest] if is_charged else None
    if account:
        costs, can_pay = [f"{account.approval.dataset}: It is charged {charge_of(ledger, account)}."], True
    else:
        costs, can_pay = _costs(terms, ledger)
    if not can_pay:
        found.obstacles += ["No dataset's cap can pay for this study, so it cannot be approved.", *costs]
        found.obstacles += _reserved(ledger)
    if not is_charged:
        objections = ledger.policy().objections(terms.privacy, about)
        if objections:
            found.obstacles += ["This node's policy does not allow the study:", *objections]
        if ledger.has_unconfirmed_exclusions():
            found.obstacles.append(CONFIRM_EXCLUSIONS)
    marks = fingerprints(home, ledger, terms)
    weaker = "" if unit == "patient" else f" A patient with several {unit}s is protected less."
    products = ", ".join(filter(None, (STAGES[stage.name].product for stage in terms.stages)))
    found.plain = {
        "Who asks": [
            *_through(home, found.digest),
            f"Institution: {about.institution or _UNSTATED}",
            f"Contact: {about.contact or _UNSTATED}",
            f"Ethics reference: {about.ethics or _UNSTATED}",
        ],
        "Why": [
            f"Purpose: {about.purpose or _UNSTATED}",
            "Who asks and why are the researcher's own words. dopafed cannot check them.",
        ],
        "What leaves": _what_leaves(terms),
        _COSTS: [
            f"The study claims ε = {terms.privacy.epsilon:g} for each {unit}, and this node has checked that. The "
            f"smaller ε is, the less can be learned of one {unit}.{weaker} It is charged to their budget for life.",
            *(costs if can_pay else ["No cap can pay that."]),
        ],
        "Who shares the noise": [missing_cards(marks, terms) or "This hospital has the card of every listed hospital."],
        "What we get back": [f"When the study ends, this hospital is sent {products} and a report."],
    }
    uses = [*problems_of(home, account.approval), *skipped_of(home, account.approval)] if account else []
    if len(uses) > MAX_LISTED + 1:
        uses[MAX_LISTED + 1 :] = ["There are further causes."]
    if uses:
        found.plain[_USES] = uses
    found.limits = limits_of_the_guarantee()
    found.details = details[len(about.facts) :]
    found.hospitals = [f"{key}  {name} ({marks[name]})" for name, key in terms.hospitals.items()]
    found.has_changed_keys = CHANGED in marks.values()


def _through(home: NodeHome, digest: str) -> list[str]:
    """Say which server has proposed a study, if the node has several."""
    servers = {view.server_folder.name: view.membership.address for view in home.servers()}
    proposer = home.proposer(digest)
    return [f"Server: {servers[proposer]}"] if len(servers) > 1 and proposer in servers else []


def _what_leaves(terms: Terms) -> list[str]:
    colluders = terms.privacy.colluders
    assumed = "none shares"
    if colluders:
        verb = "shares" if colluders == 1 else "share"
        assumed = f"at most {colluders} of the hospitals that you trust, or that they trust, {verb}"
    contents = "; ".join(STAGES[stage.name].plain_contents(terms.design) for stage in terms.stages)
    caveats = []
    if terms.superlink:
        caveats.append(
            "This study runs on a Flower SuperLink, whose operator supplies the code that runs here. Other code could "
            "read the images, so all that follows holds only if they ship dopafed's."
        )
    return [
        *caveats,
        "No image, label, value of a column, patient id or file name leaves.",
        f"What leaves is {sum(stage.rounds for stage in terms.stages):,} sums over this hospital's patients, each with "
        f"noise added and under a mask. They are of: {contents}.",
        f"The server sees the noisy totals over at least {terms.privacy.min_hospitals} listed hospitals. It may have "
        "invented those that have no card here, and ε allows for that. It and every "
        "hospital get what is made from them, and may pass that on. What has left cannot be recalled.",
        f"The stated ε assumes that {assumed} what it knows with the server.",
    ]


def _costs(terms: Terms, ledger: Ledger) -> tuple[list[str], bool]:
    """Return a line or two for each dataset, and whether any can pay. With no dataset, no cap is in the way yet."""
    caps, quote = ledger.caps(), Quote(terms)
    lines, can_pay = [], not caps.datasets
    for name, dataset in caps.datasets.items():
        try:
            guarantee(terms)
            caps.require_room(name, quote)
            lines.append(f"{name}: {Allowance(caps, name).quoted(quote)}")
            can_pay = True
        except UserError as error:
            lines.append(f"{name}: {error}")
        unfit = mismatch(caps.versions[name].layout, terms) if name in caps.versions else None
        if unfit:
            lines.append(f"The study would use nothing of it, since {unfit[1]}.")
        if name in caps.versions and terms.model.per == SLIDE.name:
            lines.append(_work_on_slides(terms, caps.versions[name].capacity))
        if terms.columns or terms.model.inputs:
            lines.append(f"It offers {', '.join(dataset.reading.columns) or 'no columns'}.")
        covariates = terms.model.input.covariates
        unstated = [
            f"{one.name} in {one.unit}" for one in covariates if one.unit and not own_unit(one.name, dataset.reading)
        ]
        if unstated:
            lines.append(f"It is taken to have {', '.join(unstated)}. If it has not, update it with --column-unit.")
        lacking = not_offered(terms, dataset)
        if lacking:
            lines.append(f"The study asks for {lacking}")
    return lines or [NO_DATASET], can_pay


def _work_on_slides(terms: Terms, capacity: Capacity) -> str:
    """Say what a dataset's tiles take. The server chooses their size, and with it their number."""
    kind = terms.model.input
    bounds = capacity.bounds(kind)
    tiles, disk = kind.max_embeddings(bounds), capacity.cache_bytes(terms) + kind.footprint(bounds).disk
    seconds = tiles * SECONDS_A_PIXEL * kind.image_size**2 + capacity.decoding_seconds(kind)
    return (
        f"At its capacity it has {tiles:,} tiles, which need {math.ceil(disk / MEGABYTE):,} MB of disk. With the "
        f"default backbone, approving takes about {seconds / 3600:,.1f} hours of one processor core."
    )


def _reserved(ledger: Ledger) -> list[str]:
    return [
        f"The study {study_label(account.approval.study, digest)} has reserved budget and has not begun. To withdraw "
        "from it would give that back."
        for digest, account in ledger.accounts().items()
        if not (account.closed or account.has_begun)
    ]


def _as_text(found: Review) -> str:
    lines = [found.heading, f"Digest {found.digest}", *found.obstacles]
    if not found.plain:
        return "\n".join(lines)
    for question, sentences in found.plain.items():
        # A line that is wrapped is indented further, so that the researcher's words cannot pass for the node's.
        lines += ["", question, *(f"  {one}" if question == _COSTS else _wrapped(one, "  ") for one in sentences)]
    lines += ["", "The study in detail", *found.details]
    lines += ["", "What ε does not cover", *(_wrapped(limit, "  - ") for limit in found.limits)]
    lines += ["", "Hospitals and their fingerprints", *(f"  {line}" for line in found.hospitals), ""]
    if found.can_be_approved:
        command = f"  dopafed node approve {found.digest}"
        if found.has_changed_keys:
            lines.append("A fingerprint has CHANGED from the one on its card. Ask that hospital, not the server, why.")
            command += " --changed-keys"
        lines += ["Nothing leaves until you run:", command]
    if found.is_waiting:
        lines += ["To tell the researcher that you will not take part:", f"  dopafed node decline {found.digest}"]
    return "\n".join(lines).rstrip()


def _wrapped(words: str, indent: str) -> str:
    return textwrap.fill(
        words, _WIDTH, initial_indent=indent, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
