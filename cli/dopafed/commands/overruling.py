"""The flags with which an operator overrules what dopafed concludes from patient ids."""

from typing import TYPE_CHECKING, Annotated

import typer

from dopafed_common.errors import UserError

if TYPE_CHECKING:
    from dopafed_client.consent.census import Overruling

AcceptIds = Annotated[
    str | None,
    typer.Option(metavar="REASON", help="Overrule the identity check: say why each id is one person. Name no patient."),
]
OtherNumbering = Annotated[
    list[str] | None,
    typer.Option(metavar="DATASET=REASON", help="Say why an id means another person in that dataset. Repeatable."),
]


def parsed_overruling(accept_ids: str | None, other_numbering: list[str] | None) -> "Overruling":
    from dopafed_client.consent.census import Overruling

    numberings = {}
    for text in other_numbering or ():
        name, _, reason = (part.strip() for part in text.partition("="))
        if not reason:
            raise UserError(
                f"--other-numbering should be DATASET=REASON, such as 'eyes=another clinic' (found {text!r})."
            )
        numberings[name] = reason
    return Overruling(accept_ids and accept_ids.strip(), numberings)
