"""From a table's cells to a time and whether it ended in the event.

A table has a time and an event, or the dates of entry, of the event and of the last contact. Each row is read by
itself, so a date that could be read in two ways is a problem whatever the other rows show.
"""

import datetime
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dopafed_common.data.labels.columns import bare, required
from dopafed_common.data.meanings import Meanings, Numbers, Unclear, is_missing
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.text import class_key
from dopafed_common.data.units import DAYS, OwnUnit, unit_key
from dopafed_common.errors import UserError

UNKNOWN_UNIT = "units"
"""What a simulation calls a unit of time that nobody has stated."""

_SCOPE = "(os|pfs|dfs|dss|rfs|efs|pfi|dfi|overallsurvival|survival|surv|followup|fu)"
_UNIT = "(in)?(days?|weeks?|months?|years?)"
_USUAL = {
    "time": re.compile(f"{_SCOPE}?(time|duration|timetoevent)?{_UNIT}|{_SCOPE}?(time|duration|timetoevent)|followup"),
    "event": re.compile(
        f"{_SCOPE}?(event|status)(observed|indicator)?|vitalstatus|(is)?(death|dead|died|deceased|alive|cens(or(ed)?)?)"
        "|cnsr|os|pfs|dfs|(event|death)date|dateof(event|death)"
    ),
    "entry": re.compile("entry|(entry|start|diagnosis|baseline|index)date|dateof(entry|diagnosis)"),
    "last_contact": re.compile("(dateof)?last(contact|followup|seen)(date)?"),
}
# Under such a header, one table means the event by 1, and another means its absence.
_EITHER_WAY = re.compile("cens|cnsr|alive|living|surviv(ed|or)|^survival$|free")
_OF_DATES = re.compile("date|^dt|dt$|^dod$")
_MARKS = {"1": True, "yes": True, "y": True, "true": True, "0": False, "no": False, "n": False, "false": False}
_EVENT = {"event", "dead", "death", "died", "deceased", "relapse", "relapsed", "recurrence", "recurred", "progression"}
_NO_EVENT = {"censored", "alive", "living", "no event", "lost", "lost to follow-up", "diseasefree", "disease-free"}
_CODE_AND_WORD = re.compile("([01]): ?(.+)")
"""cBioPortal writes 1:DECEASED and 0:LIVING."""

_UNIT_IN_A_HEADER = re.compile("(?<![0-9])(?<![0-9][ _-])(?:day|week|month|year)")
"""After a number, as in os_5year, it is the length of the follow-up."""

_TIME_OF_DAY = re.compile(r"[ T][0-9]{1,2}:[0-9]{2}.*")
_ORDERS = {"dmy": "%d %m %y", "mdy": "%m %d %y", "ymd": "%y %m %d"}
_WITH_MONTH = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d")


def event_in(cell: str) -> bool | None:
    """Return whether a cell says that the event was seen, or None if it says neither."""
    key = class_key(cell)
    coded = _CODE_AND_WORD.fullmatch(key)
    if coded:
        is_event = coded[1] == "1"
        return None if event_in(coded[2]) is (not is_event) else is_event
    if key in _EVENT | _NO_EVENT:
        return key in _EVENT
    return _MARKS.get(key)


def is_called_an_event(column: str) -> bool:
    """Return whether a column has a usual name for an event or for censoring."""
    return bool(_USUAL["event"].fullmatch(bare(column)))


def date_in(cell: str, order: str | None) -> datetime.date | None:
    """Return the date in a cell, or None if it has none. Raise Unclear if it could be either of two."""
    text = _TIME_OF_DAY.sub("", cell)
    parts = re.findall(r"[0-9]+|[^\W0-9]+", re.sub("^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1-\2-\3", text))
    if len(parts) != 3:
        return None
    formats: Sequence[str]
    if not all(map(str.isdecimal, parts)):
        formats = [*_WITH_MONTH, "%y %b %d" if order == "ymd" else "%d %b %y"]
    elif len(parts[0]) == 4:
        formats = ["%Y %m %d"]
    else:
        orders = [order] if order else list(_ORDERS)
        formats = [_ORDERS[one].replace("%y", "%Y" if len(parts[2]) == 4 else "%y") for one in orders]
    dates = set()
    for form in formats:
        with suppress(ValueError):
            dates.add(datetime.datetime.strptime(" ".join(parts), form).date())
    if len(dates) > 1:
        raise Unclear(
            f"has the date {cell!r}, which could be {' or '.join(map(str, sorted(dates)))}; say how dates are written, "
            "with --date-order dmy, mdy or ymd"
        )
    return dates.pop() if dates else None


def label_of(time: float, has_event: bool) -> str:
    """Return a record's label."""
    return f"{time!r} {'event' if has_event else 'censored'}"


def parsed_label(label: object) -> tuple[float, bool]:
    """Return the time and the event of a record's label."""
    time, word = str(label).split()
    return float(time), word == "event"


def own_unit(columns: Sequence[str], options: ReadOptions) -> str | None:
    """Return the unit of a table's times, if its options, its dates or its header give one."""
    if len(columns) > 2:
        return "days"
    units = {unit_key(word) for word in _UNIT_IN_A_HEADER.findall("".join(columns[:1]).casefold())}
    return options.time_unit or (units.pop() if len(units) == 1 else None)


class Times(Meanings):
    """A reader of times to an event. It gives them in the study's `unit`, or without one in the table's own."""

    are_names = False

    def __init__(self, options: ReadOptions, unit: str | None, is_workbook: bool) -> None:
        super().__init__(options.aliases, ["time"], multi_label=False)
        self._options, self._unit = options, unit
        self._numbers = Numbers(ReadOptions(decimal=options.decimal), None, None, is_workbook)
        # Beside a 2, a 1 may be censoring, as it is in R.
        self._has_other_codes = any(code.isdecimal() and not self.is_ignored(code) for code in options.aliases)
        self._are_own = functools.cache(self._are_own_columns)

    def own_columns(self, header: Sequence[str], path: Path) -> list[int]:
        """Return the columns of the time and the event, or those of the entry, the event and the last contact."""
        options = self._options
        asked = {role: getattr(options, f"{role}_column") for role in _USUAL}
        asked["time"] = asked["time"] or options.label_column
        usual = {role: [name for name in header if _USUAL[role].fullmatch(bare(name))] for role in _USUAL}
        has_dates = asked["entry"] or asked["last_contact"] or (usual["entry"] and not (asked["time"] or usual["time"]))
        asked["last_contact"] = asked["last_contact"] or asked["time"]
        places = []
        for role in ("entry", "event", "last_contact") if has_dates else ("time", "event"):
            names, option = [asked[role]] if asked[role] else usual[role], f"--{role.replace('_', '-')}-column"
            if len(names) > 1:
                choices = " and ".join(map(repr, names))
                raise UserError(f"In {path}, the columns {choices} could each be meant. Choose one with {option}.")
            if not names or names == [NONE]:
                raise UserError(
                    f"{path} has no column for the {role.replace('_', ' ')}. It has "
                    f"{', '.join(map(repr, filter(None, header))):.1000}. Name yours with {option}."
                )
            places.append(required(header, names[0], path))
        if len(set(places)) < len(places):
            raise UserError(f"In {path}, one column is given two roles. The time and the event each need their own.")
        return places

    def is_class(self, column: str) -> bool:
        return True

    def class_of(self, cell: str) -> str | None:
        raise Unclear("has no time and event; add the dataset with --task survival")

    def class_in_columns(self, columns: Sequence[str], cells: Sequence[str]) -> str | None:
        if not self._are_own(tuple(columns)):
            return self.class_of("")
        if self._is_left_out(columns, cells):
            return None
        time, has_event = self._from_dates(columns, cells) if len(cells) > 2 else self._from_time(columns, cells)
        own = own_unit(columns, self._options)
        factor = OwnUnit(1.0, own).factor_to(self._unit) if own else 1.0
        if factor is None:
            raise Unclear(f"has its time in {own}, and the study's {self._unit!r} is none of {', '.join(DAYS)}")
        return label_of(float(f"{time * factor:.12g}"), has_event)

    def warnings(self) -> Iterator[str]:
        return self._numbers.warnings()

    def _are_own_columns(self, columns: tuple[str, ...]) -> bool:
        """A node may have read the dataset for another task, whose columns must not pass for times."""
        try:
            return self.own_columns(columns, Path()) == list(range(len(columns)))
        except UserError:
            return False

    def _is_left_out(self, columns: Sequence[str], cells: Sequence[str]) -> bool:
        """An alias of a number is meant for the event's codes. For a time, it names the column too, as in days:999."""
        if len(cells) > 2:  # With dates, an empty cell for the event is ordinary.
            return any(map(self.is_ignored, cells if cells[1] else cells[::2]))
        time = f"{columns[0]}:{cells[0]}"
        return (
            self.is_ignored(cells[1]) or self.is_ignored(time) or (is_missing(cells[0]) and self.is_ignored(cells[0]))
        )

    def _from_time(self, columns: Sequence[str], cells: Sequence[str]) -> tuple[float, bool]:
        cell, own = cells[0], own_unit(columns, self._options)
        if is_missing(cell):
            raise Unclear(f"has no time; give it one, or leave such rows out with --alias '{cell}=ignore'")
        if re.search("[0-9][-/][0-9a-z]", cell, re.IGNORECASE) or cell.count(".") == 2:
            raise Unclear(f"has {cell!r} for a time; for dates, give --entry-column and --last-contact-column")
        number, unit = re.fullmatch(r"(.*?) ?([^\W0-9]*)", cell, re.DOTALL).groups()  # type: ignore[union-attr]
        if unit and unit_key(unit) != own:
            raise Unclear(f"has the time {cell!r}; write a number alone, or give the column's unit with --time-unit")
        time = float(str(self._numbers.class_of(number)))
        if time < 0:
            raise Unclear(
                f"has the time {cell}, which is below zero; correct it, or give --alias '{columns[0]}:{cell}=ignore'"
            )
        return time, self._event(columns[1], cells[1])

    def _from_dates(self, columns: Sequence[str], cells: Sequence[str]) -> tuple[float, bool]:
        """The event's column has its date, or else says whether the last contact was the event."""
        entry, end = self._date(columns[0], cells[0]), date_in(cells[1], self._options.date_order)
        has_event = end is not None
        if end is None:
            # No date means no event. Without a status, or with a formula's error, nothing is known.
            has_no_date = _OF_DATES.search(bare(columns[1])) and is_missing(cells[1]) and not cells[1].startswith("#")
            has_event = False if has_no_date else self._event(columns[1], cells[1])
            end = self._date(columns[2], cells[2])
        if end > datetime.date.today() + datetime.timedelta(days=1):
            raise Unclear(f"ends on {end}, which is in the future; write the year in full, or leave the date out")
        if end < entry:
            raise Unclear(f"ends on {end}, before its entry on {entry}; correct it, or see --date-order")
        return float((end - entry).days), has_event

    def _date(self, column: str, cell: str) -> datetime.date:
        date = date_in(cell, self._options.date_order)
        if date is None:
            raise Unclear(f"has {cell!r} for {column!r}, which is no date; write it as 2020-12-31, or see --date-order")
        return date

    def _event(self, column: str, cell: str) -> bool:
        meaning = self._aliased(cell)
        has_event = event_in(meaning)
        is_mark = class_key(meaning) in _MARKS and meaning == cell
        is_unsure = is_mark and (self._has_other_codes or _EITHER_WAY.search(bare(column)))
        if has_event is None or is_unsure:
            raise Unclear(
                f"has {cell!r} for {column!r}, which does not say whether the event was seen; give each value of that "
                f"column its meaning, as in --alias '{cell}=event' or --alias '{cell}=censored'"
            )
        return has_event
