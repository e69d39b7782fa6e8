"""The flags with which an operator overrules what dopafed concludes from patient ids."""

from typing import Annotated

import typer

AcceptIds = Annotated[
    str | None,
    typer.Option(metavar="REASON", help="Overrule the identity check: say why each id is one person. Name no patient."),
]
OtherNumbering = Annotated[
    list[str] | None,
    typer.Option(metavar="DATASET=REASON", help="Say why an id means another person in that dataset. Repeatable."),
]
