"""The names of a study's classes."""

from collections import Counter
from typing import Annotated

from pydantic import AfterValidator, Field

from dopafed_common.data.text import class_key
from dopafed_common.schema import Text


def distinct(names: list[str]) -> list[str]:
    folded = Counter(map(class_key, names))
    repeated = [name for name in names if folded[class_key(name)] > 1]
    if repeated:
        raise ValueError(f"names {repeated[0]!r} more than once")
    return names


Classes = Annotated[list[Text], Field(min_length=1, max_length=1000), AfterValidator(distinct)]
