"""Whether joining pays for each hospital: its own model alone, the study's, and the study's adapted."""

from collections.abc import Iterator, Sequence
from statistics import mean

import numpy as np

from dopafed.simulation.comparison.data import ComparisonData, Experiment
from dopafed_client.adaptation.examples import Examples, numbered
from dopafed_client.adaptation.fitting import DEFAULT_RECIPE, Recipe
from dopafed_client.adaptation.hospitals import own_models
from dopafed_client.adaptation.methods import method_for
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import MODELS, OwnModels
from dopafed_server.planning.proposal import require_complete


def joining(
    compared: ComparisonData, experiment: Experiment, shared: Classifier, recipe: Recipe = DEFAULT_RECIPE
) -> OwnModels | None:
    cohort, names = compared.cohort, require_complete(compared.plan)[1]

    def hospitals() -> Iterator[tuple[str, Examples]]:
        for name, share in zip(names, experiment.shares, strict=True):
            places = compared.images_of(share)
            if places:
                inputs, fixed = (one.inputs[places].numpy() for one in (cohort, compared.counted))
                patients = numbered([patient for patient in share for _ in cohort.groups[patient]])
                yield (
                    name,
                    method_for(shared).of_inputs(shared, inputs, fixed, cohort.labels[places].tolist(), patients),
                )

    test = method_for(shared).of_inputs(
        shared, experiment.inputs, experiment.fixed_inputs, experiment.targets, np.arange(len(experiment.targets))
    )
    owners = None if experiment.owners is None else {name: experiment.owners == n for n, name in enumerate(names)}
    return own_models(shared, hospitals(), test, owners, recipe)


def averaged(runs: Sequence[OwnModels]) -> OwnModels:
    """Each hospital's mean over runs that differ only in their noise."""
    hospitals = {
        name: first.model_copy(
            update={model: mean(getattr(run.hospitals[name], model) for run in runs) for model in MODELS}
        )
        for name, first in runs[0].hospitals.items()
    }
    return runs[0].model_copy(update={"hospitals": hospitals})
