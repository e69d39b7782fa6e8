"""Alone, shared and adapted for every simulated hospital, each scored on its own mix of cases."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from dopafed_client.adaptation.examples import Examples
from dopafed_client.adaptation.fitting import DEFAULT_RECIPE, MIN_PATIENTS, Recipe
from dopafed_client.adaptation.methods import method_for
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import HospitalScores, OwnModels


def own_models(
    shared: Classifier,
    hospitals: Iterable[tuple[str, Examples]],
    test: Examples,
    owners: Mapping[str, NDArray[np.bool_]] | None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> OwnModels | None:
    """`owners` marks each hospital's own test images, if the data says whose they are."""
    task, found, of_shared = shared.task, {}, None
    measure = task.main_measure("thresholds" if shared.spec.balanced else None)
    for name, training in hospitals:
        if len(np.unique(training.patients)) < MIN_PATIENTS:
            continue
        models = method_for(shared).fit(shared, training, recipe)
        weights = owners[name].astype(float) if owners else task.mix_weights(test.wanted, training.wanted)
        of_shared = models["shared"].outcomes(test) if of_shared is None else of_shared
        outcomes = {key: of_shared if key == "shared" else one.outcomes(test) for key, one in models.items()}
        values = {
            key: float(task.weighted_scores(one, test.wanted, weights[None])[measure][0])
            for key, one in outcomes.items()
        }
        if np.isfinite(list(values.values())).all():
            found[name] = HospitalScores(images=len(training), **{k: round(v, 6) for k, v in values.items()})
    source = "its own test images" if owners else f"the test images{task.words.reweighted}"
    return OwnModels(measure=measure, scored_on=source, hospitals=found) if found else None
