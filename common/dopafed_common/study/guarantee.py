"""What a study's noise guarantees, and against whom.

Everything here follows from the study's stages, and never from the ε that it claims. Observers differ in how many
shares of a round's noise they know, so each gets an ε of its own from the same accountant.

`noise_factor` and `noise_of_mean` tell the server how noisy its sums are. No ε depends on them.
"""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from dopafed_common.errors import UserError
from dopafed_common.privacy import accounting
from dopafed_common.privacy.integers import shares
from dopafed_common.privacy.rules import covering_mu
from dopafed_common.privacy.stage import Stage, Unit
from dopafed_common.schema import Document, Hex32, absent, unset
from dopafed_common.study.plan import HospitalsPerPatient
from dopafed_common.study.terms import Terms

ONLY_SCORES = "This ε covers only the scores. The model was trained by another study, whose ε is not included."


class Observers(Document):
    """The study's ε against each of three observers."""

    server: float
    """This ε holds only if every listed hospital is real. A server that invents some is not alone."""
    colluders_and_server: float
    broken_masks: float
    """The ε against someone who sees one hospital's messages without their masks."""


class Guarantee(Document):
    """A study's guarantee, as a review and a result state it."""

    epsilon: float
    """The ε against the declared colluders together with the server."""
    delta: float
    unit: Unit
    colluders: int
    observers: Observers
    trusts_superlink: Annotated[bool, Field(exclude_if=unset)] = False
    hospitals_per_patient: HospitalsPerPatient = 1
    start_from: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The hash of an earlier model that training began from, and that this ε does not cover."""
    validated: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The hash of a finished model that the study only scored, and that this ε does not cover."""


def epsilon_against(terms: Terms, colluders: int, *, replace: bool = False, all_real: bool = False) -> float:
    """Return ε of the whole study, lost rounds included, against the server together with `colluders` hospitals.

    With `replace`, the patient's records change at one hospital. Otherwise the patient comes or goes at as many as the
    study declares. `all_real` assumes that the server has invented no hospital.
    """
    unknown = unknown_noise(terms, colluders, all_real=all_real)
    copies = 1 if replace else terms.privacy.hospitals_per_patient
    stages, held_out = terms.sides
    return accounting.epsilon(
        stages, terms.privacy.delta, held_out=held_out, unknown_noise=unknown, replace=replace, copies=copies
    )


def covering_epsilon(terms: Terms, colluders: int, *, replace: bool = False, all_real: bool = False) -> float:
    """Return ε of the Gaussian release that a cap's filter takes the study for, with `epsilon_against`'s options."""
    unknown = unknown_noise(terms, colluders, all_real=all_real)
    copies = 1 if replace else terms.privacy.hospitals_per_patient
    cases, delta = accounting.cases(*terms.sides, unknown, replace, copies), terms.privacy.delta
    return accounting.gaussian_epsilon(max(covering_mu(case, delta, replace) for case in cases), delta)


def unknown_noise(terms: Terms, colluders: int, *, all_real: bool = False) -> float:
    """Return the smallest standard deviation of a round's noise that the observers do not know, in units of σC.

    With R real hospitals in the round, they do not know R − colluders shares, and never the patient's own hospital's.
    The server chooses R, and can fill the round up with invented hospitals.
    """
    real = terms.round_sizes if all_real else range(1, len(terms.hospitals) + 1)
    return math.sqrt(min(shares(size, colluders) / shares(size, terms.privacy.colluders) for size in real))


def guarantee(terms: Terms) -> Guarantee:
    """Return the guarantee of a study that is to be run. Refuse one that is archived, or claims too small an ε."""
    terms.require_runnable()
    return checked_claim(terms)


def checked_claim(terms: Terms) -> Guarantee:
    """Account the study from its stages, and refuse it if that comes to more than it claims."""
    privacy = terms.privacy
    found = epsilon_against(terms, privacy.colluders)
    if not found <= privacy.epsilon:
        raise UserError(
            f"The study claims ε = {privacy.epsilon:g}, but its noise gives ε = {accounting.round_up(found):.3f}. "
            "Do not take part in it, and tell the researcher."
        )
    return accounted(terms)


def accounted(terms: Terms) -> Guarantee:
    """Return what the stages give, whatever the study claims. A study that has run must keep its result and report."""
    privacy = terms.privacy

    def stated(colluders: int) -> float:
        exact = epsilon_against(terms, colluders, all_real=True)  # That matters only against the server alone.
        # Rounding up must not carry a figure that is within the budget past it.
        return min(accounting.round_up(exact), privacy.epsilon if exact <= privacy.epsilon else math.inf)

    return Guarantee(
        epsilon=stated(privacy.colluders),
        delta=privacy.delta,
        unit=privacy.unit,
        colluders=privacy.colluders,
        observers=Observers(
            server=stated(0),
            colluders_and_server=stated(privacy.colluders),
            broken_masks=stated(len(terms.hospitals) - 1),
        ),
        trusts_superlink=terms.superlink,
        hospitals_per_patient=privacy.hospitals_per_patient,
        start_from=terms.start_from,
        validated=terms.validation.sha256 if terms.validation else None,
    )


def noise_factor(trusted: Sequence[int], colluders: int) -> float:
    """Return the standard deviation of a round's noise, relative to a round whose hospitals all trust each other.

    `trusted` says how many of the round's hospitals each one trusts, itself included.
    """
    if not trusted:
        return 1.0
    usual = shares(len(trusted), colluders)
    return math.sqrt(sum(usual / shares(count, colluders) for count in trusted) / len(trusted))


def noise_of_mean(
    terms: Terms, stage: Stage, round_sizes: Sequence[int], noise_factors: Sequence[float] | None = None
) -> float:
    """Return the standard deviation of each number in the mean of rounds with these numbers of hospitals."""
    rounds = zip(round_sizes, noise_factors or [1.0] * len(round_sizes), strict=True)
    variance = sum(factor**2 * size / shares(size, terms.privacy.colluders) for size, factor in rounds)
    return stage.noise_multiplier * stage.bound * math.sqrt(variance) / len(round_sizes)


def in_words(stated: Guarantee) -> list[str]:
    """Return the lines that state a guarantee and its conditions."""
    hospitals = f"{stated.colluders} hospital{'' if stated.colluders == 1 else 's'}"
    together, server, broken = (
        accounting.round_up(epsilon)  # One that is held at the budget may have more than three places.
        for epsilon in (stated.observers.colluders_and_server, stated.observers.server, stated.observers.broken_masks)
    )
    condition = ", if every listed hospital is real" if stated.colluders else ""
    lines = [
        f"Privacy by {stated.unit}, at δ = {stated.delta:g}",
        f"  ε = {together:<7.3f} against the server together with {hospitals}",
        f"  ε = {server:<7.3f} against the server alone{condition}",
        f"  ε = {broken:<7.3f} against someone who breaks the masks",
    ]
    if stated.colluders == 0:
        del lines[1]
        lines.append("  With colluders = 0 the first ε does not hold against a hospital, which knows its own noise.")
    if stated.unit != "patient":
        lines.append(f"  This protects each {stated.unit}. A patient with several {stated.unit}s is protected less.")
    if stated.hospitals_per_patient > 1:
        lines.append(f"  This holds for one {stated.unit} at up to {stated.hospitals_per_patient} of the hospitals.")
    if stated.start_from:
        lines.append("  This is what the study adds. The model also holds an earlier one, which this ε does not cover.")
    if stated.validated:
        lines.append(f"  {ONLY_SCORES}")
    if stated.trusts_superlink:
        lines.append("  A Flower SuperLink ships the hospitals' code: ε holds only if its operator ships dopafed's.")
    return lines
