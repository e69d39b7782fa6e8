"""Which image or slice of an exam mattered most to a model's answer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.instances import Instance
from dopafed_common.models.classifier import Classifier


def most_important(model: Classifier, views: Sequence[Instance], rows: list[NDArray[np.float32]]) -> Instance:
    """Return the view that speaks most for the likeliest class. `rows` are the views' inputs.

    That is the view without which the class's probability falls furthest. In a volume, the half of its slices that
    keeps it higher is then taken in its place, again and again, until one slice is left.
    """
    if len(views) == 1:
        return views[0]
    kind = model.spec.input

    def probabilities(inputs: NDArray[np.float32]) -> NDArray[np.float64]:
        return model.task.probabilities(model.logits(inputs[None]).double())[0].numpy()

    def support(others: Sequence[NDArray[np.float32]]) -> float:
        return model.task.support(probabilities(kind.pooling.pool(others)), answer)

    answer = probabilities(kind.pooling.pool(rows))
    # Of very many volumes, the views that are kept may all be reformatted ones.
    taken = [place for place, view in enumerate(views) if view.is_as_taken] or range(len(views))
    place = min(taken, key=lambda place: support(rows[:place] + rows[place + 1 :]))
    view = views[place]
    while halves := view.halves():
        own = model.inputs_of(halves)
        view = halves[int(np.argmax([support([*rows[:place], row, *rows[place + 1 :]]) for row in own]))]
    return view
