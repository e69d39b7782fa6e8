"""Scores on labelled images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.results.result import Scores


def score(probabilities: NDArray[np.float32], labels: Sequence[int], classes: Sequence[str], source: str) -> Scores:
    from sklearn.metrics import roc_auc_score  # Slow to import, and only a server with a test set needs it.

    truth = np.asarray(labels)
    correct = probabilities.argmax(axis=1) == truth
    recall = {int(label): float(correct[truth == label].mean()) for label in np.unique(truth)}
    areas = [roc_auc_score(truth == label, probabilities[:, label]) for label in recall] if len(recall) > 1 else []
    return Scores(
        source=source,
        images=len(truth),
        accuracy=float(correct.mean()),
        balanced_accuracy=float(np.mean(list(recall.values()))),
        auc=float(np.mean(areas)) if areas else None,
        recall={name: recall.get(label) for label, name in enumerate(classes)},
    )
