"""The commands that say where a hospital's data is."""

from typing import Annotated

import typer

from dopafed.commands.node.home import By, Note, deciding_in
from dopafed.commands.options import Data, Home, Unit
from dopafed.commands.overruling import AcceptIds, OtherNumbering
from dopafed.commands.reading import PerOption, ReadingFlags, TaskOption, with_reading
from dopafed.tools.typed_values import parsed_overruling


@with_reading
def add(
    name: Annotated[str, typer.Argument(help="A local name for the dataset.")],
    data: Data,
    epsilon_cap: Annotated[float, typer.Option(help="The most that all studies on it may ever spend.")],
    delta_cap: Annotated[float, typer.Option(help="Likewise for delta.")] = 1e-4,
    unit: Annotated[Unit | None, typer.Option(help="The cap's unit. Default: patient, if the data has ids.")] = None,
    colluders: Annotated[int, typer.Option(help="Charge studies as if this many hospitals side with the server.")] = 1,
    plain_sums: Annotated[
        bool, typer.Option("--plain-sums", help="Add up the studies' epsilon and delta, which allows fewer studies.")
    ] = False,
    per: PerOption = None,
    task: TaskOption = None,
    multi_label: Annotated[
        bool, typer.Option("--multi-label", help="An image can have several findings, such as one in each row.")
    ] = False,
    accept_ids: AcceptIds = None,
    other_numbering: OtherNumbering = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
    *,
    reading: ReadingFlags,
) -> None:
    """Register a dataset, with its lifetime privacy cap. Every image is decoded, and the ids are checked."""
    from dopafed.display import showing
    from dopafed_client.consent.approval import add_dataset, checked_listing, with_its_task
    from dopafed_common.data.per import Scope, per_named
    from dopafed_common.data.reading import Reading

    node, how = deciding_in(home, by, note), Reading.checked(reading | {"multi_label": multi_label}, "The command")
    overruling = parsed_overruling(accept_ids, other_numbering)
    with showing() as progress:
        scope = Scope(per_named(per or ("exam" if unit == "exam" else None)))
        how = with_its_task(data, how, scope, task)
        listing, inspected = checked_listing(data, how, progress, scope)
        dataset = add_dataset(
            node,
            name,
            listing,
            epsilon_cap=epsilon_cap,
            delta_cap=delta_cap,
            unit=unit and unit.value,
            colluders=colluders,
            plain_sums=plain_sums,
            reading=how,
            overruling=overruling,
            inspected=inspected,
        )
    patients = f" of {len({r.patient for r in listing.split('train')}):,} patients" if listing.has_patients else ""
    typer.echo(" ".join(listing.notes), err=True)
    typer.echo(
        f"Added {name}: {len(listing.split('train')):,} {listing.per}s{patients}, "
        f"capped at ε = {epsilon_cap:g} and δ = {delta_cap:g} by {dataset.unit}."
    )


def move(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    data: Data,
    accept_ids: AcceptIds = None,
    other_numbering: OtherNumbering = None,
    by: By = None,
    note: Note = None,
    home: Home = None,
) -> None:
    """Follow a dataset to a new path, with its cap and its approved studies. Move the files yourself first."""
    from dopafed.display import showing
    from dopafed_client.consent.moving import move_dataset

    node, overruling = deciding_in(home, by, note), parsed_overruling(accept_ids, other_numbering)
    with showing() as progress:
        entry = move_dataset(node, name, data, overruling, progress)
    typer.echo(f"{name} is now at {entry.path}. It keeps its cap, its spending and its exclusions.")
