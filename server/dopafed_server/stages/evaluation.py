"""The evaluation. Its first complete round shows where the scores lie, and the later ones bin them there."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.models.classifier import Classifier
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.stages.evaluation import joined
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.clinical import of_noisy_bins
from dopafed_common.tasks.figures import AnyPrivateScores
from dopafed_common.tasks.scores import PrivateScores
from dopafed_common.tasks.subgroups import with_groups
from dopafed_server.rounds.journal_files import State
from dopafed_server.stages.repeated import Repeated

_FIRST = "evaluation.first"


class Evaluating(Repeated):
    def __init__(
        self, terms: Terms, stage: Stage, state: State, history: Sequence[Span], weights: Callable[[], list[bytes]]
    ) -> None:
        super().__init__(terms, stage, state, history, lambda: joined([*weights(), *filter(None, self._layouts())]))
        self._state, self._design = state, terms.design

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        super().absorb(number, total)
        self._state.setdefault(_FIRST, total.copy())

    def scores(self, classifiers: Mapping[str, Classifier | None]) -> dict[str, AnyPrivateScores]:
        """The scores of everyone are those of the groups' sum, which has the noise of them all."""
        terms, design, found = self._terms, self._design, {}
        mean = self.mean()
        if mean is None or terms.evaluation is None:
            return {}
        later = sum(span.length for span in self._complete()) - 1
        totals, firsts = self._parts(self._total), self._parts(self._state.get(_FIRST, mean[0]))
        for place, ((name, classifier), layout) in enumerate(zip(classifiers.items(), self._layouts(), strict=True)):
            if classifier is None:
                continue
            tally = classifier.tally(design.tally).laid_out(layout if later else b"")
            pairs = (
                tally.with_first(first, total - first, later)
                for first, total in zip(firsts[:, place], totals[:, place], strict=True)
            )
            (tally, *_), means = zip(*pairs, strict=True)
            whole = tally.scores(np.sum(means, axis=0), mean[1] * len(means) ** 0.5, terms.classes, terms.ordered)
            if isinstance(whole, PrivateScores):
                whole = _with_clinical(whole, terms)
            column = terms.evaluation.by
            if column:
                groups = (tally.scores(own, mean[1], terms.classes, terms.ordered) for own in means)
                whole = with_groups(whole, column, dict(zip(design.groups, groups, strict=True)))
            found[name] = whole
        return found

    def _parts(self, total: NDArray[np.float64]) -> NDArray[np.float64]:
        return total.reshape(len(self._design.groups), len(self._design.classifiers), -1)

    def _layouts(self) -> list[bytes]:
        if _FIRST not in self._state:
            return [b""] * len(self._design.classifiers)
        return list(map(self._design.tally.refined, self._parts(self._state[_FIRST]).sum(axis=0)))


def _with_clinical(scores: PrivateScores, terms: Terms) -> PrivateScores:
    """With two classes, the second's bins are the first's, read from the other end."""
    assert terms.evaluation is not None
    bins = dict(scores.bins)
    if len(terms.classes) == 2 and not terms.model.multi_label and (own := bins.get(terms.classes[0])):
        mirrored = {
            "edges": [1 - edge for edge in own.edges[::-1]],
            "without": own.having[::-1],
            "having": own.without[::-1],
        }
        bins[terms.classes[1]] = own.model_copy(update=mirrored)
    clinical = {name: of_noisy_bins(one, terms.evaluation) for name, one in list(bins.items())[:40]}
    return scores.model_copy(update={"bins": bins, "clinical": clinical})
