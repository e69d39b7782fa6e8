"""A study's view of the catalogue. It reads no file, takes one patient's rows at a time, and cannot fail.

`select` groups the rows by the study's unit, and `_Selector.examples` sees one group. So no record can change how
another patient is used, and none can stop an approval.
"""

import functools
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dopafed_client.boundary.entries import SkipReason
from dopafed_client.boundary.file_list import ApprovedFile, FileList, Part, stored_label
from dopafed_client.catalogue.stored import CataloguedImage, by_unit, headers_of
from dopafed_common.data.categories import groups_of, unknown_classes
from dopafed_common.data.channel_matching import match_records, missing_counts
from dopafed_common.data.column_values import Flaws, ValueReader
from dopafed_common.data.examples import label_rows, labeller
from dopafed_common.data.meanings import Unclear, detail_reader
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import (
    Cells,
    Findings,
    Layout,
    Record,
    channels_of,
    files_of,
    joint_hash,
    masks_of,
    place_of,
    values_of,
)
from dopafed_common.privacy.assignment import is_held_out
from dopafed_common.study.terms import Terms


class Skipped(NamedTuple):
    """Some of one patient's images that the study does not use. Only the operator is told."""

    reason: SkipReason
    images: int
    patient: str | None
    words: str


@dataclass
class Selection:
    """The examples that a study uses of a catalogue, and what it skips."""

    files: list[ApprovedFile] = field(default_factory=list)
    places: list[list[int]] = field(default_factory=list)
    """For each of the files, the places of its images in the catalogue."""
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the operator is told about the dataset as a whole."""

    @property
    def file_list(self) -> FileList:
        return FileList(files=self.files)

    def skipped_counts(self) -> dict[SkipReason, int]:
        """Return the number of images that are skipped for each reason."""
        counts: Counter[SkipReason] = Counter()
        for one in self.skipped:
            counts[one.reason] += one.images
        return dict(counts)


def select(
    images: Sequence[CataloguedImage], barred: Set[int], layout: Layout, options: ReadOptions, terms: Terms, key: bytes
) -> Selection:
    """Choose a study's examples. An example with an image whose place is `barred` is left out."""
    selector, selection = _Selector(layout, options, terms, key), Selection()
    for places in by_unit(images, terms.privacy.unit):
        own = {place: images[place] for place in places if images[place].split in selector.splits}
        if all(place in barred for place in own):
            continue
        try:
            examples, skipped = selector.examples(own, barred)
        except Exception as error:  # Whether a hospital approves must not depend on a record.
            first = next(iter(own.values()))
            examples, skipped = [], [Skipped("label", len(own), first.patient, f"{first.path} is unfit: {error!r}")]
        selection.files += [file for file, _ in examples]
        selection.places += [own_places for _, own_places in examples]
        selection.skipped += skipped
    selection.notes = [*selector.notes(), *_notes_on_channels(selection, images, terms)]
    return selection


def _notes_on_channels(selection: Selection, images: Sequence[CataloguedImage], terms: Terms) -> list[str]:
    """Say which channels are missing, or that a segmentation without channels cannot use them all."""
    if terms.model.channels:
        return missing_counts([file.source for file in selection.files])
    names = ({images[place].channels for place in places} - {()} for places in selection.places)
    count = sum(len(own) > 1 for own in names)
    if not count or not terms.model.task.labels.are_masks:
        return []
    return [f"The study declares no channels, so it uses at most one sequence of the {count:,} exams with several."]


def mismatch(layout: Layout, terms: Terms) -> tuple[SkipReason, str] | None:
    """Say why a study can use nothing of a dataset, where that follows from how the dataset was added."""
    if terms.privacy.unit == "patient" and not layout.has_patients:
        return "no_id", "the study is by patient, and the dataset has no patient ids"
    if terms.model.example.has_images and not layout.has_images:
        return "unreadable", "the study needs images, and the dataset has none"
    if terms.model.task.labels.are_masks and not layout.has_masks:
        return "label", "the study needs masks, and the dataset was added without --task segmentation"
    if layout.has_masks and not terms.model.task.labels.are_masks:
        return "label", "the dataset's labels are masks, and the study is no segmentation"
    return None


class _Selector:
    """It selects one patient's examples at a time, and keeps nothing of a patient that bears on another."""

    def __init__(self, layout: Layout, options: ReadOptions, terms: Terms, key: bytes) -> None:
        self._layout, self._options, self._terms, self._key = layout, options, terms, key
        uses_test = terms.evaluation or not (terms.trains or terms.distillation)
        self.splits = {None, "train", "test"} if uses_test else {None, "train"}
        self._mismatch, self._per, self._labels = mismatch(layout, terms), terms.model.example, terms.model.task.labels
        self._meanings = terms.model.task.labels.meanings(options, terms.classes, layout.is_workbook)
        self._used_columns = [p for p, name in enumerate(layout.finding_columns) if self._meanings.is_class(name)]
        columns = [layout.finding_columns[place] for place in self._used_columns]
        self._read_label = functools.cache(labeller(columns, self._meanings, bool(self._meanings.multi_label)))
        self._read_detail = detail_reader(options.model_copy(update={"decimal": None}), layout.is_workbook)
        self._values = ValueReader(terms.model.input.covariates, options)
        self._flaws = Flaws()

    def examples(
        self, own: dict[int, CataloguedImage], barred: Set[int]
    ) -> tuple[list[tuple[ApprovedFile, list[int]]], list[Skipped]]:
        """Return one patient's examples, each with the places of its images, and what was skipped."""
        patient, model = next(iter(own.values())).patient, self._terms.model
        if self._mismatch:
            return [], [Skipped(self._mismatch[0], len(own), patient, self._mismatch[1])]
        rows = {place: image.row(is_faulty=place in barred) for place, image in own.items()}
        header = headers_of(list(own.values()))
        labelled = label_rows(rows.values(), self._label, model.series, self._options.series_aliases, header)
        found = self._per.examples(labelled.rows, self._layout, header)
        skipped = []
        problems = [*labelled.problems, *found.problems]
        if problems:
            skipped.append(Skipped("label", len(found.faulty), patient, problems[0]))
        channels, aliases = self._per.cut.channels, self._options.channel_aliases
        matched = match_records(found.records, list(rows.values()), header, channels, aliases)
        if matched.problems:
            skipped.append(Skipped("unreadable", len(matched.faulty), patient, matched.problems[0]))
        unwanted = len(labelled.unwanted) + len(matched.unused)
        if unwanted:
            skipped.append(Skipped("series", unwanted, patient, "they are of other series"))
        place_of_file, examples = {row.path: place for place, row in rows.items()}, []
        for record in matched.records:
            places = [place_of_file[path] for path in files_of(record.path)]
            unknown = unknown_classes([record], self._terms.classes) if self._labels.are_names else []
            if unknown:
                skipped.append(Skipped("label", len(places), patient, self._not_a_class(unknown[0])))
            else:
                examples.append((self._approved(record, [own[place] for place in places]), places))
        return examples, skipped

    def notes(self) -> list[str]:
        columns = self._layout.finding_columns
        lacking = self._meanings.unrecorded(columns) if columns and self._meanings.multi_label else []
        notes = [
            f"there is no column for the finding {name!r}, so it counts as unknown; see --alias COLUMN=FINDING"
            for name in lacking
            if not self._meanings.is_ignored(name)
        ]
        unfit = [f"{words}. Until then, they count as missing." for words in self._flaws.in_words()]
        return [*notes, *self._meanings.warnings(), *unfit]

    def _label(self, cells: Cells) -> str | Findings | None:
        """Read a row's label. Of the columns of findings, a study reads those that are named like its classes."""
        if isinstance(cells, str):
            return self._read_label(cells)
        if not self._used_columns:
            raise Unclear("has no column that is one of the study's classes; see --alias COLUMN=CLASS")
        return self._read_label(tuple(cells[place] for place in self._used_columns))

    def _not_a_class(self, name: str) -> str:
        return (
            f"the label {name!r} is not among the study's classes; give it a meaning with --alias '{name}=CLASS', or "
            f"pass over it with --alias '{name}={self._terms.model.task.words.pass_over}'"
        )

    def _approved(self, record: Record, images: Sequence[CataloguedImage]) -> ApprovedFile:
        record = self._labels.with_aliases(record, self._options)
        terms, pixels = self._terms, joint_hash(image.pixels for image in images)
        if terms.validation or not terms.evaluation:
            held_out = bool(terms.validation)
        elif self._layout.has_splits:
            held_out = record.split == "test"
        else:
            held_out = is_held_out(record.patient or pixels, self._key, terms.evaluation.held_out)
        if terms.columns or terms.model.inputs:
            details = tuple((name, self._read_detail(name, cell)) for name, cell in record.details)
            record = replace(record, details=details)
        with_values = self._values.with_values(record.path, record.details)
        self._flaws.add(with_values)
        (target,) = self._labels.targets([record], terms.classes, Path(images[0].path))
        declared = self._per.cut.channels
        return ApprovedFile(
            path=str(place_of(record.path)),
            sha256=joint_hash(image.sha256 for image in images),
            pixels=pixels,
            label=stored_label(target),
            patient=record.patient,
            held_out=held_out,
            parts=tuple(Part(image.path, image.sha256, image.pixels) for image in images) if len(images) > 1 else (),
            masks=masks_of(record.path),
            groups=groups_of(record, terms.columns),
            channels=channels_of(record.path) if declared else (),
            declared=declared,
            values=values_of(with_values),
        )
