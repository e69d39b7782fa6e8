"""The commands that say where a hospital's data is."""

from typing import Annotated

import typer

from dopafed.commands.node.home import By, Note, deciding_in
from dopafed.commands.options import Data, Home, Unit
from dopafed.commands.overruling import AcceptIds, OtherNumbering
from dopafed.commands.reading import MultiLabel, PerOption, ReadingFlags, TaskOption, with_reading
from dopafed_client.consent.typed_values import parsed_overruling


@with_reading
def add(
    name: Annotated[str, typer.Argument(help="A local name for the dataset.")],
    data: Data,
    epsilon_cap: Annotated[
        float, typer.Option(help="The most that all studies may ever spend of one patient's privacy.")
    ],
    delta_cap: Annotated[float, typer.Option(help="Likewise for delta.")] = 1e-4,
    unit: Annotated[
        Unit | None, typer.Option(help="The cap's unit. Default: patient. Data without ids needs it.")
    ] = None,
    colluders: Annotated[int, typer.Option(help="Charge studies as if this many hospitals side with the server.")] = 1,
    plain_sums: Annotated[
        bool, typer.Option("--plain-sums", help="Add up the studies' epsilon and delta, which allows fewer studies.")
    ] = False,
    per: PerOption = None,
    task: TaskOption = None,
    multi_label: MultiLabel = None,
    accept_ids: AcceptIds = None,
    other_numbering: OtherNumbering = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
    *,
    reading: ReadingFlags,
) -> None:
    """Read a dataset into a catalogue, and set each of its patients' lifetime cap. The ids are checked."""
    from dopafed_client.catalogue.reading import with_its_task
    from dopafed_client.consent import datasets, outcomes
    from dopafed_common.data.listing import sound
    from dopafed_common.data.reading import Reading
    from dopafed_common.display import showing

    node, how = deciding_in(home, by, note), Reading.checked(reading | {"multi_label": multi_label}, "The command")
    overruling, cap_unit = parsed_overruling(accept_ids, other_numbering), unit and unit.value
    with showing() as progress:
        listing, how = with_its_task(data, how, task, per, cap_unit)
        sound(listing).require_training_images()
        added = datasets.add_dataset(
            node,
            name,
            listing,
            epsilon_cap=epsilon_cap,
            delta_cap=delta_cap,
            unit=cap_unit,
            colluders=colluders,
            plain_sums=plain_sums,
            reading=how,
            overruling=overruling,
            progress=progress,
        )
    typer.echo("\n".join(outcomes.read(node, added)))


@with_reading
def update(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    task: TaskOption = None,
    multi_label: MultiLabel = None,
    new_layout: Annotated[
        bool, typer.Option("--new-layout", help="Accept that its labels, ids or splits now come from elsewhere.")
    ] = False,
    anew: Annotated[
        bool, typer.Option("--anew", help="The record of who has spent what is lost. Count all studies for everybody.")
    ] = False,
    accept_ids: AcceptIds = None,
    other_numbering: OtherNumbering = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
    *,
    reading: ReadingFlags,
) -> None:
    """Read a dataset again: new, changed and gone patients. Options that you give are kept from now on."""
    from dopafed_client.consent import datasets, outcomes
    from dopafed_common.display import showing

    node, overruling = deciding_in(home, by, note), parsed_overruling(accept_ids, other_numbering)
    options = reading | {
        key: value for key, value in (("task", task), ("multi_label", multi_label)) if value is not None
    }
    with showing() as progress:
        updated = datasets.update_dataset(
            node, name, options, overruling=overruling, new_layout=new_layout, anew=anew, progress=progress
        )
    typer.echo("\n".join(outcomes.read(node, updated)))


def move(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    data: Data,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Follow a dataset to a new path, with its cap and its approved studies. Move the files yourself first."""
    from dopafed_client.consent.datasets import move_dataset

    entry = move_dataset(deciding_in(home, by, note), name, data)
    typer.echo(f"{name} is now at {entry.path}. It keeps its cap, its spending and its exclusions.")
