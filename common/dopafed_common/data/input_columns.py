"""The clinical columns that a study declares as a model's inputs. In the code, each is a *covariate*."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dopafed_common.data.text import class_key
from dopafed_common.schema import Document, Text, absent

MAX_INPUTS, MAX_CATEGORIES = 200, 50
_NARROWEST = 1e-15


def _as_text(category: object) -> object:
    return str(category).lower() if isinstance(category, int) else category


def _each_once(names: list[str]) -> list[str]:
    if len(set(map(class_key, names))) < len(names):
        raise ValueError("should name each only once")
    return names


_End = Annotated[float, Field(ge=-1e15, le=1e15)]
_Categories = Annotated[
    list[Annotated[Text, BeforeValidator(_as_text)]],
    Field(min_length=1, max_length=MAX_CATEGORIES),
    AfterValidator(_each_once),
]


class InputColumn(Document):
    """One column under [model.inputs]. Only a simulation may leave it empty, and read it from the data."""

    range: Annotated[list[_End] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None
    """For a number, its lowest and its highest value, such as `[18, 100]`."""
    unit: Annotated[Text | None, Field(exclude_if=absent)] = None
    """For a number, its unit. A hospital that uses another says so with `--column-unit`."""
    categories: Annotated[_Categories | None, Field(exclude_if=absent)] = None
    """For any other column, its values, such as `["female", "male"]`. There may be up to 50."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.categories and (self.range or self.unit):
            raise ValueError("should have either a range and a unit, or categories")
        if self.range and not self.range[1] - self.range[0] >= _NARROWEST:
            raise ValueError("range: should be the lowest value and then the highest, such as [18, 100]")
        return self

    @property
    def is_declared(self) -> bool:
        return bool(self.range or self.categories)


def _distinct_columns(columns: dict[str, InputColumn]) -> dict[str, InputColumn]:
    _each_once(list(columns))
    return columns


InputColumns = Annotated[dict[Text, InputColumn], Field(max_length=MAX_INPUTS), AfterValidator(_distinct_columns)]


class Covariate(NamedTuple):
    """A declared column. Its value is a number in the study's unit, or the index of a category."""

    name: str
    categories: tuple[str, ...] = ()
    low: float = 0.0
    high: float = 1.0
    unit: str | None = None

    @property
    def words(self) -> str:
        """Say which values it can have."""
        if self.categories:
            return ", ".join(self.categories)
        return f"{self.low:.10g} to {self.high:.10g} {self.unit or ''}".strip()


def covariates_of(columns: Mapping[str, InputColumn]) -> tuple[Covariate, ...]:
    """Return the columns in their order, or none as long as some are not declared."""
    if not all(column.is_declared for column in columns.values()):
        return ()
    covariates = []
    for name, column in columns.items():
        low, high = column.range or (0.0, 1.0)
        covariates.append(Covariate(name, tuple(column.categories or ()), low, high, column.unit))
    return tuple(covariates)
