"""The functions of the Python API whose work is done elsewhere. docs/python.md describes them."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dopafed_common.data.reading import Reading
from dopafed_common.display import showing
from dopafed_common.places import cache_folder, home_folder
from dopafed_common.progress import silent
from dopafed_common.shown import Shown

Place = str | os.PathLike[str]


def check_data(
    data: Place,
    *,
    study: Place | None = None,
    per: str | None = None,
    task: str | None = None,
    reading: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """What `data check --json` prints. Problems are in its `problems`, and are not raised."""
    from dopafed.checking import report, verdict

    demands = verdict.Demands.of(Path(study) if study else None, None, None, per, None, {"task": task})
    with showing() if progress else nullcontext(silent) as show:
        found = verdict.check_data(Path(data), _reading(reading), demands, show)
    return Shown(json.loads(report.as_json(found)), words=report.in_words(found))


def survey(data: Place, out: Place, columns: Sequence[str] = (), **settings: Any) -> dict[str, Any]:
    """Simulate a study that only counts. The settings are those of `simulate`."""
    from dopafed.simulation.run import simulate

    return simulate(data, out, survey=columns, **settings)


def validate(run_dir: Place, data: Place, out: Place, **settings: Any) -> dict[str, Any]:
    """Simulate a study that only scores a finished model. The settings are those of `simulate`."""
    from dopafed.simulation.run import simulate

    return simulate(data, out, validate=run_dir, **settings)


def compare(
    data: Place,
    out: Place,
    *,
    epsilons: Sequence[float] = (0.5, 1, 3, 8),
    runs: int = 5,
    tuning: bool = True,
    local_steps: int | None = None,
    backbones: Sequence[str] = (),
    study: Place | None = None,
    hospitals: int | None = None,
    partition: str = "iid",
    settings: Mapping[str, Any] | None = None,
    reading: Mapping[str, Any] | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> dict[str, Any]:
    """Write a comparison in `out`, and return its comparison.json. It is not private.

    `settings` are dotted keys of a study file, such as "model.name". With `backbones`, those are ranked in place of the
    methods, and it returns backbones.json.
    """
    from dopafed.simulation.comparison.request import FILES, RANKING_FILES, plans_by_backbone, require_comparable
    from dopafed.simulation.setup import share_out

    budgets, folder, changes = (
        sorted(set(map(float, epsilons))),
        Path(out),
        {**(settings or {}), "evaluation.share": 0.0},
    )
    shared = share_out(
        Path(data), Path(study) if study else None, hospitals, partition, changes, reading=_reading(reading)
    )
    require_comparable(shared.plan, budgets, runs, folder, RANKING_FILES if backbones else FILES)
    if backbones:
        plans = plans_by_backbone(shared.plan, backbones)

        from dopafed.simulation.comparison.ranking import rank_backbones
        from dopafed.simulation.comparison.ranking_outputs import ranking_table, write_ranking

        with showing() if progress else nullcontext(silent) as show:
            ranked = rank_backbones(shared, plans, budgets, runs, cache_folder(), device, show)
        write_ranking(ranked, folder)
        return Shown(json.loads((folder / RANKING_FILES[1]).read_bytes()), words=ranking_table(ranked))

    from dopafed.simulation.comparison.data import ComparisonData  # A mistake is told before torch is imported.
    from dopafed.simulation.comparison.outputs import table, write_comparison
    from dopafed.simulation.comparison.runs import run_methods

    with showing() if progress else nullcontext(silent) as show:
        compared = ComparisonData.of(shared, cache_folder(), device, show)
        rows = run_methods(compared, budgets, runs, tuning, local_steps, show)
    write_comparison(rows, compared, partition, folder)
    return Shown(json.loads((folder / FILES[1]).read_bytes()), words=table(rows, compared))


def export(run_dir: Place, out: Place | None = None, *, student: bool = False) -> Path:
    """Write the model as ONNX, and return its path."""
    from dopafed_common.inference.export import export_run

    return export_run(Path(run_dir), Path(out) if out else None, student)[0]


def write_paper(run_dir: Place, out: Place) -> list[Path]:
    """Write a run's methods paragraph, model card, tables and figures in the folder `out`."""
    from dopafed_common.reports.folder import write_for_a_paper

    return [Path(out, name) for name in write_for_a_paper(Path(run_dir), Path(out))]


def run_study(
    study: Place,
    out: Place | None = None,
    *,
    home: Place | None = None,
    device: str = "cpu",
    progress: Callable[[str, int, int], None] | None = None,
) -> dict[str, Any]:
    """Do what `server run` does, until the study is finished, and return its result.json. Calling it again resumes.

    `progress` is told the job, how much of it is done and how much there is. Without it, that is printed.
    """
    from dopafed_common.inputs.machine import Machine
    from dopafed_common.reports.folder import report_of
    from dopafed_common.study.file import read_plan
    from dopafed_server import service
    from dopafed_server.enrolment.home import ServerHome

    server, plan = ServerHome(home_folder(Path(home) if home else None)), read_plan(Path(study))
    folder = Path(out) if out else server.folder / "runs" / plan.name
    with nullcontext(progress) if progress else showing() as show:
        result = service.run_study(server, plan, folder, Machine(server.cache, device), show)
    return Shown(json.loads(result.encoded()), page=report_of(folder))


def server_status(home: Place | None = None) -> dict[str, Any]:
    """What `server status --json` prints. Another thread or notebook can follow a running study with it."""
    from dopafed_server.enrolment.home import ServerHome
    from dopafed_server.status import status_of, status_words

    server = ServerHome(home_folder(Path(home) if home else None))
    return Shown(status_of(server), words=status_words(server))


def _reading(keys: Mapping[str, Any] | None) -> Reading:
    return Reading.checked(dict(keys or {}), "The reading of the data")
