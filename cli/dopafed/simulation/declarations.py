"""What a real study must declare, and `simulate` and `data check` may take from the data.

That is the task, the channels and the structures. Each is taken only where nobody has given it, and the listing's notes
say so. A node takes no channel and no structure from its data.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dopafed_common.data.channels import MAX_CHANNELS
from dopafed_common.data.example_types import SLIDE, VOLUME, ExampleType, Scope, example_type_named
from dopafed_common.data.examples import fits
from dopafed_common.data.files import is_volume_file, read_file
from dopafed_common.data.limits import ImageError, explained
from dopafed_common.data.listing import Listing, label_file, list_examples
from dopafed_common.data.masks.structures import MAX_STRUCTURES
from dopafed_common.data.read_options import IGNORE, ReadOptions
from dopafed_common.data.records import Exam, Record, channels_of, masks_of
from dopafed_common.data.sequences import signature, usual_name, weighting_of
from dopafed_common.errors import UserError
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.table import TASKS
from dopafed_common.tasks.task import Task

SEGMENTATION = TASKS["segmentation"].default
_RUN = re.compile("(?<![a-z])run-[0-9]+_")


def declared_type(plan: Plan, per: str | None) -> ExampleType | None:
    """Return the type of example that `--per` or the plan's cut calls for, or None if the data is to decide."""
    if not (plan.model.channels or plan.model.microns_per_pixel):
        return example_type_named(per)
    implied = VOLUME if plan.model.channels else SLIDE
    return plan.changed({"model.per": per or plan.model.per or implied.name, "model.inputs": {}}).model.example


def chosen_inputs(plan: Plan, names: Any) -> Any:
    """Return the key `model.inputs` for `--inputs`. A column that the study file declares keeps its declaration."""
    if not isinstance(names, list):
        return names
    declared = plan.model.model_dump().get("inputs", {})
    if len(set(names)) < len(names):
        raise UserError("--inputs names a column twice.")
    return {name: declared.get(name, {}) for name in names}


def list_for_any_task(
    data: Path,
    reading: ReadOptions,
    scope: Scope,
    *,
    classes: Sequence[str] | None = None,
    multi_label: bool | None = None,
    extra_column: str | None = None,
    may_segment: bool = True,
) -> Listing:
    """List a dataset as classes or findings, or with its masks if it has no other labels and is laid out for those."""
    try:
        return list_examples(
            data, reading, classes=classes, multi_label=multi_label, extra_column=extra_column, scope=scope
        )
    except UserError as error:
        refusal = error
    try:
        listing = SEGMENTATION.labels.list_examples(data, reading, None, scope, extra_column)
    except UserError:
        raise refusal from None
    if not listing.masks and not listing.is_laid_out_for_masks:
        raise refusal
    wants_classes = classes or multi_label is not None or reading.label_column or reading.finding_columns
    has_channels = any(len(own) > 1 for own in map(_own_names, listing.records))
    is_plain = not label_file(data) and (listing.is_laid_out_for_masks or has_channels)
    if wants_classes or not (may_segment and is_plain):
        raise UserError(f"{refusal} The data has masks. To learn to segment them, add --task segmentation.")
    return replace(
        listing, notes=["The data has masks and no other labels, so the task is segmentation.", *listing.notes]
    )


def _own_names(record: Record) -> list[str]:
    """Return the name of each channel in an example, or nothing if a file has none."""
    by_file = channels_of(record.path)
    if not all(by_file):
        return []
    # The slices of a series have one name.
    return [name for names in dict.fromkeys(by_file) for name in names]


def found_channels(listing: Listing, aliases: Mapping[str, str]) -> list[str]:
    """Return the channels of a dataset whose volumes are all named, and of which some example has several."""
    if listing.per != VOLUME.name:
        return []
    examples = sorted(dict.fromkeys(tuple(_own_names(record)) for record in listing.records), key=len, reverse=True)
    if not all(examples) or any(map(_repeats_a_name, listing.records)) or max(map(len, examples), default=0) < 2:
        return []
    meant = [list(dict.fromkeys(filter(None, (_meaning(name, aliases) for name in own)))) for own in examples]
    # A weighting stands for all its names, as T1 does for acq-fast_T1w, unless an example has two of them.
    shared = {one for own in meant for one, count in Counter(map(weighting_of, own)).items() if count > 1}
    channels: dict[object, str] = {}
    for name in (name for own in meant for name in own):
        weighting = "" if weighting_of(name) in shared or name in aliases.values() else weighting_of(name)
        channel = weighting or usual_name(name)
        channels.setdefault(signature(channel), channel)
    if len(channels) > MAX_CHANNELS:
        raise UserError(
            f"{listing.source} has {len(channels)} channels ({', '.join(channels.values()):.300}), and a study has at "
            f"most {MAX_CHANNELS}. Choose them with --channels NAME,..."
        )
    return list(channels.values())


def _repeats_a_name(record: Record) -> bool:
    """Return whether several volume files of an exam have one name, as a bag of crops or of visits has."""
    if not isinstance(record.path, Exam):
        return False
    named = zip(record.path.files, channels_of(record.path), strict=True)
    names = [own for path, own in named if is_volume_file(path)]
    return len(set(names)) < len(names)


def _meaning(name: str, aliases: Mapping[str, str]) -> str:
    """Return what a channel's own name means, or an empty text if an alias leaves it out. A run repeats a sequence."""
    meaning = next((meaning for pattern, meaning in aliases.items() if fits(name, pattern)), _RUN.sub("", name))
    return "" if meaning.casefold() == IGNORE else meaning


def unused_sequences(listing: Listing) -> Iterator[str]:
    """Say so if a segmentation has no channels, and so leaves out some of its exams' sequences."""
    exams = [record.path for record in listing.records if listing.layout.has_masks and isinstance(record.path, Exam)]
    count = sum(
        len({listing.header(path).series or path for path in exam.files}) > 1 for exam in exams if not exam.declared
    )
    if count:
        yield f"{count:,} exams have several sequences, of which at most one is used. Name them with --channels."


def found_structures(task: Task, listing: Listing, reading: ReadOptions) -> dict[str, Any]:
    """Return the `classes` and `mask_values` of a study of all that a dataset's masks mark.

    Case folders like those of BraTS name no values, so each value in their masks becomes a structure.
    """
    masks = [masks_of(record.path) for record in listing.records]
    has_channels = any(isinstance(record.path, Exam) and len(record.path.declared) > 1 for record in listing.records)
    are_plain = all(len(own) < 2 and not any(mask.labels for mask in own) for own in masks)
    values = _values_in([Path(own[0].path) for own in masks if own]) if has_channels and are_plain else []
    if len(values) < 2:
        return task.labels.infer(listing.records, listing, reading)
    structures = {f"label {value}": [value] for value in values}
    return {"classes": list(structures), "mask_values": structures}


def _values_in(masks: Sequence[Path]) -> list[int]:
    """Return the values beside 0 in some masks, or nothing unless they number structures, as 255 for a rim does not."""
    from dopafed_common.data.decoding import nifti  # nibabel is slow to import.

    found: set[float] = set()
    for path in filter(is_volume_file, masks):
        try:
            with explained(path):
                for values in nifti.opened(read_file(path))[2]:
                    found.update(np.unique(values[values != 0].round(1))[: MAX_STRUCTURES + 1].tolist())
        except ImageError:
            continue  # Reading it as a mask says why.
        if not found <= set(range(1, MAX_STRUCTURES + 1)):
            return []
    return sorted(map(int, found))
