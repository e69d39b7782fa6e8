"""Matching an exam's files to the channels that a study declares. No file is read, and no other exam is seen.

A file is known by the names that its dataset gives its channels, by its DICOM header, and by its own name, in that
order. The operator's aliases come before all of these. `sequences` says which channel a name means. Two kinds of file
need no name: nnU-Net's CASE_0000 and CASE_0001 are the study's first and second channel, and an exam's only file may
hold them all along its fourth axis.

The result is an `Exam` with `declared` set, which has all that decoding needs. An approval stores it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.examples import Examples, HeaderOf, fits
from dopafed_common.data.headers import NOT_DICOM, Header
from dopafed_common.data.limits import ImageError
from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.records import Exam, Mask, Record, Row, Source, channels_of
from dopafed_common.data.sequences import channel_named, split_sequence, weighting_of, without_modalities

_NUMBER = re.compile("000[0-9]")
_NUMBERED = re.compile(f"(?P<case>.+)_(?P<position>{_NUMBER.pattern})")
_EXTENSION = re.compile(r"(\.[A-Za-z]+){1,2}$")
_GAP = re.compile("[ _.-]+|^")
_MODALITIES = {"CT": "CT", "PT": "PET", "MR": "MR MRI"}
_MAX_NAMED = 4


@dataclass
class Matched(Examples):
    """Some examples whose files have been matched to a study's channels."""

    unused: list[Path] = field(default_factory=list)
    """Files of none of the study's channels."""


def match_records(
    records: Sequence[Record],
    rows: Sequence[Row],
    header: HeaderOf,
    channels: Sequence[str],
    aliases: Mapping[str, str],
) -> Matched:
    """Match each of the records that `rows` make. If the study has no channels, they stay as they are."""
    if not channels:
        return Matched(list(records))
    found, masks = Matched(), {row.path: row.masks for row in rows if row.masks}
    for record in records:
        assert isinstance(record.path, Exam)
        try:
            exam = match_exam(record.path, header, channels, aliases)
        except ImageError as error:
            found.problems.append(str(error))
            found.faulty += record.path.files
            continue
        found.unused += sorted(set(record.path.files) - set(exam.files))
        found.records.append(replace(record, path=_with_own_masks(exam, masks)))
    return found


def _with_own_masks(exam: Exam, masks: Mapping[Path, tuple[Mask, ...]]) -> Exam:
    """Drop the masks of the files that were left out, unless those are the only ones."""
    own = {mask.path for path in exam.files for mask in masks.get(path, ())}
    return replace(exam, masks=tuple(mask for mask in exam.masks if mask.path in own) or exam.masks)


def match_exam(exam: Exam, header: HeaderOf, channels: Sequence[str], aliases: Mapping[str, str]) -> Exam:
    """Return an exam with only the files of the study's channels, and with the channels that each holds.

    This raises ImageError if two files could be one channel, or if none is any.
    """
    if not channels:
        return exam
    given = zip(exam.files, channels_of(exam), strict=True)
    files = [_File(path, own, header(path)) for path, own in given]
    positions, kept = _positions(files, channels), {}
    candidates: dict[str, dict[object, str]] = defaultdict(dict)
    for file in files:
        found = file.by_alias(channels, aliases) or _by_position(file, positions, channels) or file.by_name(channels)
        if not found and len(files) == 1 and file.is_anonymous:
            return replace(exam, channels=((),), declared=tuple(channels))
        for number, channel in enumerate(found):
            if channel != IGNORE:
                kept[file.path] = found
                candidates[channel][file.origin, number] = file.title
    for channel, origins in candidates.items():
        if len(origins) > 1:
            raise ImageError(
                f"{exam} has {len(origins)} candidates for the channel {channel!r}: {_some(origins.values())}. Give "
                "all but one another meaning, with --channel-alias 'PATTERN=NAME' or 'PATTERN=ignore'."
            )
    if not kept:
        raise ImageError(
            f"{exam} has none of the study's channels ({', '.join(channels)}), only "
            f"{_some(dict.fromkeys(file.title for file in files))}. Say which is which with "
            "--channel-alias 'PATTERN=NAME'."
        )
    return replace(exam, files=tuple(kept), channels=tuple(kept.values()), declared=tuple(channels))


class _File(NamedTuple):
    """A file, with all that it is known by."""

    path: Path
    own: tuple[str, ...]
    """The dataset's names for its channels."""
    header: Header

    @property
    def stem(self) -> str:
        return _EXTENSION.sub("", self.path.name)

    @property
    def is_anonymous(self) -> bool:
        """Whether it has only its own name."""
        return not self.own and self.header is NOT_DICOM

    @property
    def origin(self) -> object:
        """What the files of one volume have in common."""
        return self.header.series if self.header.is_slice else self.path

    @property
    def title(self) -> str:
        if self.header is not NOT_DICOM:
            return f"the series {self.header.series_words}"
        if self.own:
            return f"{self.path.name!r} ({', '.join(self.own)})"
        return repr(self.path.name)

    def by_alias(self, channels: Sequence[str], aliases: Mapping[str, str]) -> tuple[str, ...]:
        """Return its channels if an alias fits it. A pattern may leave out the case at the start of its name."""
        if not aliases:
            return ()
        if len(self.own) > 1:
            return tuple(
                channel_named(_meaning([name], None, aliases) or name, channels) or IGNORE for name in self.own
            )
        endings = [self.stem[gap.end() :] for gap in _GAP.finditer(self.stem)]
        names = [*self.own, self.header.description, self.header.modality, self.path.name, *endings]
        meanings = _meaning(list(filter(None, names)), self.path, aliases).split(",")
        return tuple(channel_named(name, channels) or IGNORE for name in meanings if name)

    def by_name(self, channels: Sequence[str]) -> tuple[str, ...]:
        """Return its channels by the first name that means any sequence, or nothing if no name does."""
        if len(self.own) > 1:
            return tuple(channel_named(name, channels) or IGNORE for name in self.own)
        series = self.header.description
        if self.header.modality in _MODALITIES:  # The CT of a PET scanner is often described as "PET CT".
            series = without_modalities(series)
        modality = _MODALITIES.get(self.header.modality, self.header.modality)
        own = self.own
        if own == split_sequence(self.stem)[1:]:  # The rest of the name may say more, as in case7_t1_fs_post.
            own = ()
        for name in (*own, f"{series} {modality}", self.stem):
            channel = channel_named(name, channels)
            if channel or weighting_of(name):
                return (channel or IGNORE,)
        return ()


def _meaning(names: Sequence[str], path: Path | None, aliases: Mapping[str, str]) -> str:
    """Return the meaning of the first alias that fits one of the names. A pattern with a / may also fit the path."""
    for pattern, meaning in aliases.items():
        fits_path = path and "/" in pattern and fits(path.as_posix(), pattern)
        if fits_path or any(fits(name, pattern) for name in names):
            return meaning
    return ""


def _positions(files: Sequence[_File], channels: Sequence[str]) -> dict[Path, int]:
    """Return the numbers of the files that are numbered like the channels of one case in nnU-Net."""
    if any(map(_NUMBER.fullmatch, channels)):  # They are then names like any other.
        return {}
    given = {file.path: int(file.own[0]) for file in files if len(file.own) == 1 and _NUMBER.fullmatch(file.own[0])}
    if given:
        return given
    matches = {file.path: _NUMBERED.fullmatch(file.stem) for file in files if file.is_anonymous}
    numbered = {path: match for path, match in matches.items() if match}
    cases = {match["case"] for match in numbered.values()}
    if len(cases) != 1:
        return {}
    (case,) = cases
    # Alone, scan_0001 is a case and no channel, and in case7_flair_0001 the word says more.
    if len(numbered) == 1 and (weighting_of(case) or not re.search("[0-9]", case)):
        return {}
    return {path: int(match["position"]) for path, match in numbered.items()}


def _by_position(file: _File, positions: Mapping[Path, int], channels: Sequence[str]) -> tuple[str, ...]:
    if file.path not in positions:
        return ()
    if max(positions.values()) >= len(channels):
        raise ImageError(
            f"{file.path} is one of files that are numbered up to {max(positions.values()):04}, so the numbers are not "
            f"those of the study's channels ({', '.join(channels)}). Name each, as in --channel-alias "
            f"'0000={channels[0]}' or '0000=ignore'."
        )
    return (channels[positions[file.path]],)


def case_of(path: Path, channels: Sequence[str], aliases: Mapping[str, str]) -> str:
    """Return what the files of one case have in common: their path without its ending that names a channel."""
    stem = _File(path, (), NOT_DICOM).stem
    for gap in reversed(list(_GAP.finditer(stem))):
        ending = stem[gap.end() :]
        if _NUMBER.fullmatch(ending) or _meaning([ending], None, aliases) or channel_named(ending, channels):
            stem = stem[: gap.start()]
            break
    return str(path.parent / stem)


def _some(titles: Collection[str]) -> str:
    return " and ".join(list(titles)[:_MAX_NAMED]) + " and others" * (len(titles) > _MAX_NAMED)


def with_missing_channels(warning: str, source: Source) -> str:
    """Return a prediction's warning, which may be empty, with the channels that its example lacks."""
    missing = source.missing_channels if isinstance(source, Exam) else []
    if not missing:
        return warning
    names = f"channel {missing[0]} is" if len(missing) == 1 else f"channels {' and '.join(missing)} are"
    return f"The {names} missing, and taken as all zeros. {warning}".strip()


def missing_counts(sources: Sequence[Source]) -> list[str]:
    """Return a sentence for each channel that some of the examples lack."""
    counts = Counter(name for source in sources if isinstance(source, Exam) for name in source.missing_channels)
    return [
        f"The channel {name!r} is missing in {count:,} of {len(sources):,} examples, where it counts as all zeros. If "
        "it has another name here, give --channel-alias 'PATTERN=NAME'."
        for name, count in counts.items()
    ]
