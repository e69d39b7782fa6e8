"""After a simulated study: what each of its hospitals scores alone, with the shared model and with an adapted one."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dopafed.simulation.setup import SHARE, Setup, hospital_home
from dopafed_client.adaptation.examples import Examples, numbered
from dopafed_client.adaptation.hospitals import own_models
from dopafed_client.adaptation.methods import method_for
from dopafed_common.data.sources import files_of
from dopafed_common.inference.prediction import model_path
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.progress import OWN_MODELS, Progress
from dopafed_common.reports.adaptation import OwnModels
from dopafed_server.planning.own_images import OwnImages


def of_simulation(workspace: Path, setup: Setup, run: Path, progress: Progress) -> OwnModels | None:
    """With the model in `run`, or else its student. The server and the hospitals have cached every image."""
    plan, cache = setup.plan, Path(setup.cache)
    images = OwnImages.public(plan).with_test(plan)
    if not images.test:
        return None
    at_server, shared = (
        Classifier.open(model_path(run), Machine(cache / side, setup.device)) for side in ("server", "hospitals")
    )
    test = method_for(shared).read(
        at_server, images.test, images.test_labels, numbered(images.test), quick=False, private=False
    )

    def shares() -> Iterable[tuple[str, Examples]]:
        for done, name in enumerate(setup.hospitals):
            progress(OWN_MODELS, done, len(setup.hospitals))
            path = hospital_home(workspace, name) / SHARE
            records = plan.task.listing(path, setup.reading, shared.classes, plan.model.scope).records
            if records:
                paths, patients = [r.path for r in records], numbered([r.patient or r.path for r in records])
                yield (
                    name,
                    method_for(shared).read(
                        shared, paths, plan.task.targets(records, shared.classes, path), patients, quick=True
                    ),
                )
        progress(OWN_MODELS, len(setup.hospitals), len(setup.hospitals))

    places = np.array([setup.test_owners.get(str(files_of(path)[0]), "") for path in images.test])
    return own_models(
        shared, shares(), test, {name: places == name for name in setup.hospitals} if any(places) else None
    )
