"""Private federated learning on medical images. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

from dopafed_common.errors import DopafedError, RunError, UserError

if TYPE_CHECKING:
    from dopafed.api import (
        adapt,
        calibrate,
        check_data,
        compare,
        evaluate,
        export,
        finish_study,
        list_studies,
        load_image,
        load_model,
        plan_study,
        pull_data,
        run_study,
        server_status,
        simulate,
        submit_study,
        survey,
        validate,
        withdraw_study,
        write_paper,
    )
    from dopafed.node import Node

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
    "finish_study",
    "list_studies",
    "load_image",
    "load_model",
    "plan_study",
    "pull_data",
    "run_study",
    "server_status",
    "simulate",
    "submit_study",
    "survey",
    "validate",
    "withdraw_study",
    "write_paper",
]


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, so that `dopafed --help` waits for no library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("dopafed.node" if name == "Node" else "dopafed.api"), name)


def __dir__() -> list[str]:
    return __all__
