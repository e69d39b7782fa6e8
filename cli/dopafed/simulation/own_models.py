"""After a simulated study: what each of its hospitals scores alone, with the shared model and with an adapted one."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dopafed.simulation.setup import SHARE, Setup, hospital_home
from dopafed_client.adaptation.fitting import Examples, numbered
from dopafed_client.adaptation.models import adapter_for, own_models
from dopafed_common.data.listing import require_no_problems
from dopafed_common.data.records import files_of
from dopafed_common.display import OWN_MODELS, Progress
from dopafed_common.inference.prediction import model_path
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import OwnModels
from dopafed_server.planning.own_images import OwnImages


def of_simulation(workspace: Path, setup: Setup, run: Path, progress: Progress) -> OwnModels | None:
    """Score the hospitals' own models, made from the model in `run` or else from its student.

    The server and the hospitals have cached every image. Without a test split, the result is None.
    """
    plan, cache = setup.plan, Path(setup.cache)
    images = OwnImages.public(plan).with_test(plan)
    if not images.test:
        return None
    at_server, shared = (
        Classifier.open(model_path(run), Machine(cache / side, setup.device)) for side in ("server", "hospitals")
    )
    test = adapter_for(at_server).read(
        images.test, images.test_labels, numbered(images.test), quick=False, private=False
    )

    def shares() -> Iterable[tuple[str, Examples]]:
        for done, name in enumerate(setup.hospitals):
            progress(OWN_MODELS, done, len(setup.hospitals))
            path = hospital_home(workspace, name) / SHARE
            records = require_no_problems(
                plan.task.labels.list_examples(path, setup.reading, shared.classes, plan.model.scope)
            ).records
            if records:
                paths = [record.path for record in records]
                labels = plan.task.labels.targets(records, shared.classes, path)
                patients = numbered([record.patient or record.path for record in records])
                yield name, adapter_for(shared).read(paths, labels, patients, quick=True)
        progress(OWN_MODELS, len(setup.hospitals), len(setup.hospitals))

    owners = np.array([setup.test_owners.get(str(files_of(path)[0]), "") for path in images.test])
    owned = {name: owners == name for name in setup.hospitals} if any(owners) else None
    return own_models(shared, shares(), test, owned)
