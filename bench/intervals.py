"""How often each 95% interval holds the truth.

    python bench/intervals.py [--runs N] [WORD ...]

Nothing is trained. Each case makes up a model's answers on a large population, whose scores are the truth. A run draws
patients from it, puts each in one of two subgroups by a coin, and scores them with the product's own code. The true gap
between the subgroups is therefore zero. A private case adds the noise of the evaluation's rounds to the counts.

Only the cases whose names have every WORD are run. All draws are seeded.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, softmax

from dopafed_client.adaptation.run import verdict
from dopafed_common.tasks.clinical import of_noisy_bins
from dopafed_common.tasks.exact_scoring import Subjects, complete_scores, resampled
from dopafed_common.tasks.regression.metrics import ErrorLayout, Scale
from dopafed_common.tasks.scores import Clinical, Levels
from dopafed_common.tasks.segmentation.metrics import DiceLayout
from dopafed_common.tasks.table import FINDINGS, SINGLE_LABEL, AnyPrivateScores, AnyScores, NamesTask
from dopafed_common.tasks.task import CountsLayout, Task

POPULATION, SPREAD = 100_000, 0.09
REGRESSION, SEGMENTATION = NamesTask(task="regression", range=[0, 1]).task, NamesTask(task="segmentation").task
ASKED = Levels(prevalence=0.1)
EPSILON_3, EPSILON_8 = 1.55, 0.67
"""The noise in the mean of the evaluation's rounds, roughly, at these budgets."""

Check = tuple[str, list[float], float]
"""The name of a figure, its interval and its true value."""


@dataclass(frozen=True)
class Case:
    name: str
    task: Task
    patients: int
    shares: tuple[float, ...] = (1,)
    """How common each class is."""
    skill: float = 1.6
    """How far the true class's logit lies above the others, in standard deviations."""
    images: int = 1
    """Of each patient. They have one label, and share most of their error."""
    outliers: float = 0
    """The share of patients whose segmentation fails, or whose number has four times the usual error."""
    noise: float | None = None
    """None for exact scores."""

    @property
    def classes(self) -> list[str]:
        return [f"class {number}" for number in range(len(self.shares))]


FIVE, FINDING_SHARES = (0.49, 0.1, 0.27, 0.06, 0.08), (0.3, 0.1, 0.03)
CASES = [
    Case("exact, 2 classes, 48 patients", SINGLE_LABEL, 48, (0.5, 0.5)),
    Case("exact, 2 classes, 48 patients, nearly perfect", SINGLE_LABEL, 48, (0.5, 0.5), skill=4),
    Case("exact, a class of 8%, 100 patients", SINGLE_LABEL, 100, (0.08, 0.92)),
    Case("exact, 2 classes, 60 patients of 5 images", SINGLE_LABEL, 60, (0.3, 0.7), images=5),
    Case("exact, 2 classes, 1,000 patients", SINGLE_LABEL, 1000, (0.3, 0.7)),
    Case("exact, 5 classes, 100 patients", SINGLE_LABEL, 100, FIVE, skill=2.5),
    Case("exact, 12 classes, 80 patients", SINGLE_LABEL, 80, (1 / 12,) * 12, skill=3),
    Case("exact, 3 findings, 150 patients", FINDINGS, 150, FINDING_SHARES),
    Case("exact, a number, 30 patients", REGRESSION, 30),
    Case("exact, a number with outliers, 200 patients", REGRESSION, 200, outliers=0.05),
    Case("exact, masks, 25 patients", SEGMENTATION, 25),
    Case("exact, masks with failures, 25 patients", SEGMENTATION, 25, outliers=0.05),
    Case("private, 2 classes, 250 patients", SINGLE_LABEL, 250, (0.5, 0.5), noise=EPSILON_3),
    Case("private, 2 classes, 250 patients, nearly perfect", SINGLE_LABEL, 250, (0.5, 0.5), skill=4, noise=EPSILON_3),
    Case("private, a class of 8%, 1,000 patients", SINGLE_LABEL, 1000, (0.08, 0.92), noise=EPSILON_3),
    Case("private, 2 classes, 60 patients, ε = 8", SINGLE_LABEL, 60, (0.5, 0.5), noise=EPSILON_8),
    Case("private, 2 classes, 20,000 patients", SINGLE_LABEL, 20_000, (0.3, 0.7), skill=2.5, noise=EPSILON_3),
    Case("private, 5 classes, 1,000 patients", SINGLE_LABEL, 1000, FIVE, skill=2.5, noise=EPSILON_3),
    Case("private, 3 findings, 2,000 patients", FINDINGS, 2000, FINDING_SHARES, noise=EPSILON_3),
    Case("private, a number, 500 patients", REGRESSION, 500, noise=EPSILON_3),
    Case("private, a number with outliers, 20,000 patients", REGRESSION, 20_000, outliers=0.05, noise=EPSILON_3),
    Case("private, masks with failures, 100 patients", SEGMENTATION, 100, outliers=0.05, noise=EPSILON_3),
]


class Population:
    """A model's answers on many patients. The examples of a patient are neighbours."""

    def __init__(self, case: Case, random: np.random.Generator) -> None:
        self.case, self.random = case, random
        self.rows: np.ndarray | None = None
        """Each patient's vector in a private regression."""
        self.size = POPULATION // case.images
        self.outcomes, self.targets = self._answers()
        self.truth = case.task.metrics.score(self.outcomes, self.targets, case.classes, "all", ordered=True)

    def draw(self) -> np.ndarray:
        """Return the places of the examples of some patients."""
        patients = self.random.integers(self.size, size=self.case.patients)
        return (patients[:, None] * self.case.images + np.arange(self.case.images)).ravel()

    def _answers(self) -> tuple[np.ndarray, np.ndarray]:
        case, random, count = self.case, self.random, len(self.case.shares)
        is_outlier = random.random(self.size) < case.outliers
        if case.task is REGRESSION:
            predicted = random.normal(0.5, 0.08, self.size)
            errors = random.normal(0, 0.04, self.size) * np.where(is_outlier, 4, 1)
            # A private score counts a larger error as four spreads, and says so. None is larger here.
            true = predicted + errors.clip(-4 * SPREAD, 4 * SPREAD)
            return 0.05 + 0.9 * predicted[:, None], np.rint(true.clip(0, 1) * 2**30).astype(int)
        if case.task is SEGMENTATION:
            dice = random.beta(40, 7, self.size) * ~is_outlier
            distance = random.lognormal(1, 0.5, self.size)
            rows = np.stack([dice / 2, np.ones(self.size), distance, np.full(self.size, np.nan)], axis=1)
            return rows[:, None], np.zeros(self.size, int)
        shared = np.repeat(random.normal(size=(self.size, count)), case.images, axis=0)
        errors = 0.8**0.5 * shared + 0.2**0.5 * random.normal(size=shared.shape)
        if case.task is FINDINGS:
            marks = (random.random(errors.shape) < case.shares).astype(int)
            log_odds = case.skill * (errors + case.skill * (marks - 0.5)) + logit(case.shares)
            return expit(log_odds).astype(np.float32), marks
        targets = np.repeat(random.choice(count, self.size, p=case.shares), case.images)
        apart = case.skill / 2**0.5
        logits = apart * (errors + apart * np.eye(count)[targets]) + np.log(case.shares)
        return softmax(logits, axis=1).astype(np.float32), targets

    def checks(self, scores: AnyScores | AnyPrivateScores) -> Iterator[Check]:
        """Yield the intervals that exact and private scores have in common."""
        for key, figure in scores.figures().items():
            yield key, figure.interval, getattr(self.truth, key)
        for key, figure in scores.gaps["coin"].get("tails", {}).items():
            yield f"gap in {key}", figure.interval, 0

    def clinical_checks(self, found: Clinical) -> Iterator[Check]:
        """Yield the first class's operating points, whose truth is what their threshold gives in the population."""
        has = self.targets[:, 0] == 1 if self.case.task is FINDINGS else self.targets == 0
        for point in found.at_specificity, found.at_sensitivity:
            named = self.outcomes[:, 0] >= point.threshold
            sensitivity, specificity = named[has].mean(), 1 - named[~has].mean()
            hits, cleared = ASKED.prevalence * sensitivity, (1 - ASKED.prevalence) * specificity
            chosen = "specificity" if point is found.at_specificity else "sensitivity"
            for key, rate in ("sensitivity", sensitivity), ("specificity", specificity):
                yield "chosen rate" if key == chosen else "other rate", getattr(point, key).interval, rate
            if point.ppv and named.any():
                yield "ppv", point.ppv.interval, hits / (hits + 1 - ASKED.prevalence - cleared)
            if point.npv and not named.all():
                yield "npv", point.npv.interval, cleared / (cleared + ASKED.prevalence - hits)
        yield "calibration error", found.calibration_error.interval, 0  # These models are calibrated.


def exact_run(population: Population) -> Iterator[Check]:
    case, places = population.case, population.draw()
    outcomes, targets = population.outcomes[places], population.targets[places]
    patients = np.repeat(np.arange(case.patients), case.images)
    is_tails = population.random.integers(2, size=case.patients)[patients] == 1
    groups = {"heads": np.flatnonzero(~is_tails).tolist(), "tails": np.flatnonzero(is_tails).tolist()}
    who = Subjects([f"patient {number}" for number in patients], "coin", groups)
    plain = case.task.metrics.score(outcomes, targets, case.classes, "some")
    scores = complete_scores(case.task, plain, outcomes, targets, case.classes, who, ASKED)
    yield from population.checks(scores)
    for name, interval in (getattr(scores, "recall_interval", None) or {}).items():
        yield "recall", interval, population.truth.recall[name]
    if case.classes[0] in scores.clinical:
        yield from population.clinical_checks(scores.clinical[case.classes[0]])
    if case.task in (SINGLE_LABEL, REGRESSION):
        yield adaptation_gain(population, places, patients)


def adaptation_gain(population: Population, places: np.ndarray, patients: np.ndarray) -> Check:
    """Compare the model, as `adapt` does, with one that gives the same answer whatever it sees."""
    case, outcomes = population.case, population.outcomes[places]
    constant = np.full_like(outcomes, 0.5)
    models = {"alone": constant, "shared": constant, "adapted": outcomes}
    if case.task is REGRESSION:
        measure, truth = "mae", np.abs(population.targets / 2**30 - 0.5).mean() - population.truth.mae
    else:
        measure, truth = "balanced_accuracy", population.truth.balanced_accuracy - 1 / len(case.classes)
    draws = resampled(case.task, population.targets[places], patients, models, 500)
    return "adapt's gain", verdict(draws, measure, case.patients).gains["shared"].interval, truth


def private_run(population: Population) -> Iterator[Check]:
    """Follow the server: all groups' bins move together after a first round, and the whole is the groups' sum."""
    case, random, places = population.case, population.random, population.draw()
    is_tails = random.integers(2, size=len(places)) == 1
    groups = places[~is_tails], places[is_tails]
    if case.task is REGRESSION:
        layout = ErrorLayout(Scale(0, 1), 0.5, SPREAD)
    else:
        layout = case.task.metrics.layout(len(case.classes), 1)
    # A round's noise is twice that of the mean of the four.
    firsts = [random.normal(exact_sum(population, layout, group), 2 * case.noise) for group in groups]
    moved = layout.with_edges(layout.better_edges(sum(firsts)))
    means = []
    for first, group in zip(firsts, groups, strict=True):
        later = random.normal(3 * exact_sum(population, moved, group), 2 * case.noise * 3**0.5)
        layout, mean = moved.averaged(first, later, 3)
        means.append(mean)
    ordered = case.task is SINGLE_LABEL
    heads, tails = (layout.scores(mean, case.noise, case.classes, ordered) for mean in means)
    whole = layout.scores(sum(means), case.noise * 2**0.5, case.classes, ordered)
    yield from population.checks(whole.with_groups("coin", {"heads": heads, "tails": tails}))
    for name, recall in getattr(whole, "recall", {}).items():
        if recall:
            yield "recall", recall.interval, population.truth.recall[name]
    if getattr(whole, "kappa", None):
        yield "kappa", whole.kappa.interval, population.truth.kappa
    if case.classes[0] in getattr(whole, "bins", {}):
        yield from population.clinical_checks(of_noisy_bins(whole.bins[case.classes[0]], ASKED))


def exact_sum(population: Population, layout: CountsLayout, places: np.ndarray) -> np.ndarray:
    """Return the sum of these patients' vectors, without noise."""
    task, outcomes, targets = population.case.task, population.outcomes[places], population.targets[places]
    if isinstance(layout, DiceLayout):
        return sum(layout.of_patient(outcome[0, :2]) for outcome in outcomes)
    if isinstance(layout, ErrorLayout):
        if population.rows is None:
            pairs = zip(population.outcomes, population.targets, strict=True)
            population.rows = np.array([layout.row(*pair) for pair in pairs])
        return population.rows[places].sum(axis=0)
    marks = targets if task is FINDINGS else np.eye(layout.classes, dtype=int)[targets]
    named = task.predictor.decide(outcomes).astype(int)
    if task is FINDINGS:
        confusion = np.array([np.bincount(cells, minlength=4) for cells in (2 * marks + named).T]).reshape(-1, 2, 2)
    else:
        confusion = marks.T @ named
    bins, edges = (
        np.zeros((layout.ranked, 2, layout.edges.shape[1] + 1)),
        expit(logit(1 / layout.classes) + layout.edges),
    )
    for number in range(layout.ranked):
        np.add.at(bins[number], (marks[:, number], np.searchsorted(edges[number], outcomes[:, number])), 1)
    return layout.vector(confusion, bins)


def coverage(case: Case, runs: int, seed: int = 0) -> dict[str, tuple[float, float, int]]:
    """Return for each figure how often its interval held the truth, its mean width, and how often it was given."""
    population, found = Population(case, np.random.default_rng(seed)), defaultdict(list)
    run = exact_run if case.noise is None else private_run
    for _ in range(runs):
        for name, (low, high), truth in run(population):
            found[name].append((low - 1e-9 <= truth <= high + 1e-9, high - low))
    return {name: (*np.mean(rows, axis=0), len(rows)) for name, rows in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    for case in CASES:
        if all(word in case.name for word in asked.words):
            print(case.name)
            for name, (held, width, count) in coverage(case, asked.runs, asked.seed).items():
                print(f"  {name:<26} {held:6.1%} of {count:>5,}, {width:.3f} wide", flush=True)


if __name__ == "__main__":
    main()
