"""What an operator types, into a command or into the console. `--help` imports this, so it must stay light."""

import re
from typing import TYPE_CHECKING

from dopafed_common.errors import UserError

if TYPE_CHECKING:
    from dopafed_client.consent.identity import Overruling


def parsed_aliases(texts: list[str] | None, flag: str = "--alias") -> dict[str, str]:
    """Parse texts of the form NAME=CLASS into a class for each name. Errors name the option `flag`."""
    aliases: dict[str, str] = {}
    for text in texts or ():
        # In a label such as >=5, the sign is part of the name.
        name, meaning = (part.strip() for part in [*re.split("(?<![<>])=", text, maxsplit=1), ""][:2])
        if not meaning:
            raise UserError(f"{flag} should be NAME=CLASS, such as {flag} ödem=oedema (found {text!r}).")
        if aliases.setdefault(name, meaning) != meaning:
            raise UserError(f"{flag} gives {name!r} two meanings.")
    return aliases


def parsed_columns(given: str | None) -> dict[str, str]:
    """Parse a list of the form A,B=C. A name without a second one stands for itself."""
    pairs = ([side.strip() for side in part.split("=", 1)] for part in (given or "").split(",") if part.strip())
    return {pair[0]: pair[-1] for pair in pairs}


def parsed_overruling(accept_ids: str | None, other_numbering: list[str] | None) -> "Overruling":
    """Parse the options --accept-ids and --other-numbering."""
    from dopafed_client.consent.identity import Overruling

    numberings = {}
    for text in other_numbering or ():
        name, _, reason = (part.strip() for part in text.partition("="))
        if not reason:
            raise UserError(
                f"--other-numbering should be DATASET=REASON, such as 'eyes=another clinic' (found {text!r})."
            )
        numberings[name] = reason
    return Overruling(accept_ids and accept_ids.strip(), numberings)
