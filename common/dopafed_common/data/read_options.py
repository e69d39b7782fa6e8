"""How a dataset's owner says that its labels are to be read. None of it leaves the hospital."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dopafed_common.data.text import class_key
from dopafed_common.data.units import OwnUnit
from dopafed_common.schema import Document, Text, absent, unset

NONE = "none"
"""As a column: there is none. As a label in a multi-label study: no finding."""
IGNORE = "ignore"
PATIENT_OPTIONS = ("patient_column", "patient_pattern", "patient_field")
LABEL_OPTIONS = ("label_column", "finding_columns")
OPTIONS_OF_A_TASK = dict.fromkeys(
    ("time_column", "event_column", "entry_column", "last_contact_column", "time_unit", "date_order"), "survival"
)
"""The options that only one task reads its labels by, each with that task's name."""


def _compiles(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    if groups > 1:
        raise ValueError("should have one group in parentheses, around the patient; write others as (?:...)")
    return pattern


def _one_meaning_each(aliases: dict[str, str]) -> dict[str, str]:
    meanings: dict[str, str] = {}
    for name, meaning in aliases.items():
        if class_key(meanings.setdefault(class_key(name), meaning)) != class_key(meaning):
            raise ValueError(f"give {name!r} two meanings")
    return aliases


def _is_a_unit(text: str) -> str:
    OwnUnit.parse(text)
    return text


Option = Annotated[Text | None, Field(exclude_if=unset)]
_PatientField = Literal["PatientID", "PatientName", "OtherPatientIDs"]


class ReadOptions(Document):
    """The operator's options for reading one dataset. What is not set is taken from the data."""

    file_column: Option = None
    """The column that names the files, or several that each name a file of the row's exam, as `A,B`. With `none`, the
    table has no images."""
    label_column: Option = None
    """The column of the labels. With `none`, the folders are taken as the classes, whatever their names."""
    patient_column: Option = None
    """The column of the patient ids. With `none`, no ids are used, not even DICOM's."""
    split_column: Option = None
    """The column of the splits. With `none`, no column is used, and no folder among images with masks."""
    exam_column: Option = None
    """The column of the exam ids. With `none`, no column is used, and an image may be a whole exam."""
    finding_columns: Annotated[list[Text], Field(exclude_if=unset)] = Field(default=[])
    """The columns that are findings."""
    time_column: Option = None
    """For survival, the column of the times from each patient's entry to their event or their last contact."""
    event_column: Option = None
    """For survival, the column that says whether the event was seen, or has its date. With `none`, a regression takes
    no column for one."""
    entry_column: Option = None
    """For survival by dates, the column of the dates from which time is counted."""
    last_contact_column: Option = None
    """For survival by dates, the column of the last date on which each patient was seen."""
    time_unit: Annotated[Literal["days", "weeks", "months", "years"] | None, Field(exclude_if=unset)] = None
    """The unit of `time_column`. By default it is the one that its header names, or else the study's."""
    date_order: Annotated[Literal["dmy", "mdy", "ymd"] | None, Field(exclude_if=unset)] = None
    """The order of the day, the month and the year, for dates that could be read either way."""
    patient_pattern: Annotated[Annotated[Text, AfterValidator(_compiles)] | None, Field(exclude_if=unset)] = None
    """A regular expression whose group, or whole match, in a file's name is the patient. One with a `/` is matched
    against the path within the dataset."""
    patient_field: Annotated[_PatientField | None, Field(exclude_if=unset)] = None
    """The DICOM field that names the patient, whatever the label file says."""
    sheet: Option = None
    """The sheet of an xlsx file. It is needed if several sheets have a header."""
    task: Option = None
    """The task whose labels a node's dataset has, unless they are classes. A study's test set has the study's task."""
    decimal: Annotated[Literal["point", "comma"] | None, Field(exclude_if=unset)] = None
    """The decimal mark, for numbers that could be read either way."""
    columns: Annotated[dict[Text, Text], Field(exclude_if=unset)] = Field(default={})
    """The columns that a study may learn from, count or score by. It maps the study's name for each to its header here,
    or to `none` for one that is missing throughout."""
    column_aliases: Annotated[dict[str, Text], Field(exclude_if=unset)] = Field(default={})
    """What a value in such a column means. It maps `"COLUMN:VALUE"` to the meaning."""
    column_units: Annotated[dict[Text, Annotated[Text, AfterValidator(_is_a_unit)]], Field(exclude_if=unset)] = Field(
        default={}
    )
    """The unit of such a column here. It is a name, such as `months`, or a multiple of the study's, such as
    `88.4 µmol/L`."""
    multi_label: Annotated[bool | None, Field(exclude_if=absent)] = None
    """Whether an image can have several findings, and so several rows with different labels. By default the study or
    the data decides."""
    series_aliases: Annotated[dict[str, Text], Field(exclude_if=unset)] = Field(default={})
    """What a series description or a body part here means in a study's patterns."""
    channel_aliases: Annotated[dict[str, Text], Field(exclude_if=unset)] = Field(default={})
    """Which of a study's channels a sequence's name, a series description or a file's name means here. It maps a
    pattern to a channel, to `ignore`, or for a 4-D file to several with commas between."""
    aliases: Annotated[dict[str, Text], AfterValidator(_one_meaning_each), Field(exclude_if=unset)] = Field(default={})
    """What a label here means. It maps the label to a class, or to `ignore`."""

    @model_validator(mode="after")
    def _one_source_each(self) -> Self:
        if self.patient_column and self.patient_pattern:
            raise ValueError("give a patient column or a patient pattern, not both")
        if self.patient_field and (self.patient_column or self.patient_pattern):
            raise ValueError("give a patient field alone, without a patient column or pattern")
        if self.label_column and self.finding_columns:
            raise ValueError("give a label column or finding columns, not both")
        for spelling in self.column_aliases:
            if ":" not in spelling:
                raise ValueError(f"write the column alias {spelling!r} as COLUMN:VALUE=MEANING")
        return self

    def with_aliases(
        self,
        aliases: Mapping[str, str],
        series: Mapping[str, str] | None = None,
        channels: Mapping[str, str] | None = None,
    ) -> "ReadOptions":
        """Return these options with further aliases of labels, series and channels, which override earlier ones."""
        replaced = set(map(class_key, aliases))
        kept = {name: meaning for name, meaning in self.aliases.items() if class_key(name) not in replaced}
        changes = {"aliases": kept | dict(aliases)}
        for key, patterns in (("series_aliases", series), ("channel_aliases", channels)):
            first = dict(patterns or {})  # The first pattern that fits a name counts.
            changes[key] = first | getattr(self, key) | first
        return ReadOptions.checked(self.model_dump() | changes, "The aliases")

    def with_columns(self, columns: Mapping[str, str], aliases: Mapping[str, str]) -> "ReadOptions":
        """Return these options with further offered columns, and further aliases of their values."""
        changes = {"columns": self.columns | dict(columns), "column_aliases": self.column_aliases | dict(aliases)}
        return ReadOptions.checked(self.model_dump() | changes, "The columns")

    def changed(self, changes: Mapping[str, object]) -> "ReadOptions":
        """Return these options with others in their place. Aliases and columns are added to those that are here."""
        new = ReadOptions.checked(dict(changes), "The options")
        values = self.model_dump()
        for alternatives in (PATIENT_OPTIONS, LABEL_OPTIONS):
            if not changes.keys().isdisjoint(alternatives):
                values = {key: value for key, value in values.items() if key not in alternatives}
        values |= {key: value for key, value in changes.items() if not isinstance(value, dict)}
        values["column_units"] = self.column_units | new.column_units
        merged = ReadOptions.checked(values, "The options")
        merged = merged.with_aliases(new.aliases, new.series_aliases, new.channel_aliases)
        return merged.with_columns(new.columns, new.column_aliases)

    def offering(self, names: Iterable[str]) -> "ReadOptions":
        """Return these options with the columns `names` offered too, by their own headers unless they have others."""
        offered = set(map(class_key, self.columns))
        further = {name: name for name in names if class_key(name) not in offered}
        return self.model_copy(update={"columns": further | self.columns})

    def without_patients(self) -> "ReadOptions":
        """Return these options without patient ids, for images that the guarantee does not cover."""
        return self.model_copy(update={"patient_column": NONE, "patient_pattern": None, "patient_field": None})


AS_FOUND = ReadOptions()
