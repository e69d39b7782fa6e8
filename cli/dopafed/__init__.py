"""Private federated learning on medical images. docs/python.md describes the public names, which are all here."""

import importlib
from typing import TYPE_CHECKING, Any

from dopafed_common.errors import DopafedError, RunError, UserError

if TYPE_CHECKING:
    from dopafed.api import (
        check_data,
        compare,
        export,
        run_study,
        server_status,
        survey,
        validate,
        write_paper,
    )
    from dopafed.node import Node
    from dopafed.planning import plan_study
    from dopafed.simulation.run import simulate
    from dopafed_client.adaptation.evaluation import evaluate
    from dopafed_client.adaptation.run import adapt
    from dopafed_common.data.images import load_image
    from dopafed_common.inference.calibration import calibrate
    from dopafed_common.inference.prediction import load_model

__all__ = [
    "DopafedError",
    "Node",
    "RunError",
    "UserError",
    "adapt",
    "calibrate",
    "check_data",
    "compare",
    "evaluate",
    "export",
    "load_image",
    "load_model",
    "plan_study",
    "run_study",
    "server_status",
    "simulate",
    "survey",
    "validate",
    "write_paper",
]

# Imported on first use, so that `dopafed --help` does not wait for NumPy or torch.
_HOMES = {
    "Node": "dopafed.node",
    "adapt": "dopafed_client.adaptation.run",
    "calibrate": "dopafed_common.inference.calibration",
    "evaluate": "dopafed_client.adaptation.evaluation",
    **dict.fromkeys(
        ("check_data", "compare", "export", "run_study", "server_status", "survey", "validate", "write_paper"),
        "dopafed.api",
    ),
    "load_image": "dopafed_common.data.images",
    "load_model": "dopafed_common.inference.prediction",
    "plan_study": "dopafed.planning",
    "simulate": "dopafed.simulation.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
