"""`dopafed audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dopafed.commands import options
from dopafed.commands.reading import ReadingFlags, with_reading
from dopafed_common.errors import UserError

if TYPE_CHECKING:
    from dopafed_common.schema import Document

_HOSPITALS, _CANARIES = 5, 40_000
_MODELS = 32


@with_reading
def audit(
    epsilon: Annotated[float | None, typer.Option(help="The budget whose claim is checked. Default: 3.")] = None,
    delta: options.Delta = None,
    hospitals: Annotated[int | None, typer.Option(min=2, max=100, help="Default: 5, or 10 with --membership.")] = None,
    colluders: options.Colluders = None,
    hospitals_per_patient: Annotated[int | None, typer.Option(help="Each canary is at so many. Default: 1.")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, max=300, help="Of training. Default for canaries: 20.")] = None,
    sampling_rate: Annotated[float | None, typer.Option(help="Default for canaries: 1.")] = None,
    canaries: Annotated[int | None, typer.Option(min=1, max=200_000, help="At least so many. Default: 40,000.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    membership: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Instead, attack models that are trained on this data.")
    ] = None,
    models: Annotated[int | None, typer.Option(min=8, help="With --membership: of each kind. Default: 32.")] = None,
    study: Annotated[Path | None, typer.Option(metavar="FILE", help="With --membership: a study file.")] = None,
    device: options.DeviceOption = options.Device.cpu,
    *,
    reading: ReadingFlags,
) -> None:
    """Attack the hospitals' own release code, and print a lower bound on epsilon beside the claim.

    It exits with status 1 if the bound refutes the claim.
    """
    changes = {
        "privacy.epsilon": epsilon,
        "privacy.delta": delta,
        "privacy.colluders": colluders,
        "privacy.hospitals_per_patient": hospitals_per_patient,
        "training.rounds": rounds,
        "training.sampling_rate": sampling_rate,
        "evaluation.share": 0.0,
    }
    if membership and canaries:
        raise UserError("--canaries is not for --membership. Leave out one of them.")
    if not membership and (models or study):
        raise UserError("--models and --study are for --membership. For canaries, give the study's settings as flags.")
    if membership:
        found, words = _of_members(membership, study, hospitals, changes, reading, models or _MODELS, device.value)
    else:
        found, words = _of_canaries(hospitals or _HOSPITALS, changes, canaries or _CANARIES)
    typer.echo(found.model_dump_json(indent=2) if as_json else words)
    if getattr(found, "refuted", False):
        raise typer.Exit(1)


def _of_canaries(hospitals: int, changes: dict[str, Any], canaries: int) -> tuple["Document", str]:
    from dopafed.simulation.audit.plan import canary_plan

    plan = canary_plan(hospitals, changes)

    import numpy as np

    from dopafed.simulation.audit import attack
    from dopafed_common.display import showing

    with showing() as progress:
        found = attack.audit(plan, canaries, np.random.default_rng(), progress)
    return found, attack.in_words(found)


def _of_members(
    data: Path,
    study: Path | None,
    hospitals: int | None,
    changes: dict[str, Any],
    reading: ReadingFlags,
    models: int,
    device: str,
) -> tuple["Document", str]:
    from dopafed.simulation.setup import share_out
    from dopafed_common.data.reading import Reading

    shared = share_out(data, study, hospitals, "iid", changes, reading=Reading.checked(reading, "The command"))
    if shared.plan.distillation:
        raise UserError("--membership attacks trained models. Take [distillation] out of the study file.")

    from dopafed.simulation.audit.membership import in_words, membership
    from dopafed.simulation.comparison.data import ComparisonData
    from dopafed_common.display import showing
    from dopafed_common.places import cache_folder

    with showing() as progress:
        found = membership(ComparisonData.of(shared, cache_folder(), device, progress), models, progress)
    typer.echo("No ε covers these figures: they come from all the data, many times.", err=True)
    return found, in_words(found)
