"""`predict` with a model that outlines."""

import csv
import itertools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from dopafed_common.data.channels import case_of, first_channel, in_nnunet_folder
from dopafed_common.data.files import is_volume_file
from dopafed_common.data.instances import Files
from dopafed_common.data.labels.references import is_mask
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.structures import Flags, Structures
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Source, place_of
from dopafed_common.display import as_text, harmless
from dopafed_common.errors import UserError, listed
from dopafed_common.inference.mask_files import MaskFile, write_mask
from dopafed_common.inference.prediction import sources_at
from dopafed_common.inputs.segmentation import Scan
from dopafed_common.models.classifier import Classifier
from dopafed_common.storage import write_whole


@dataclass(frozen=True)
class Outline:
    """A model's answer for one example, as its mask file has it."""

    scan: Scan
    mask: MaskFile

    @property
    def flags(self) -> Flags:
        return self.mask.flags

    @property
    def sizes(self) -> dict[str, float]:
        return {name: size.amount for name, size in self.mask.sizes.items()}

    @property
    def unit(self) -> str:
        return next(iter(self.mask.sizes.values())).unit

    @property
    def label(self) -> str:
        return "|".join(name for name, size in self.sizes.items() if size)


def scan_of(model: Classifier, files: Files) -> tuple[Scan, str]:
    """Return an example as the model sees it, and the warning that it gets if it is outside the model's domain."""
    scan = model.reader.read_one(files)
    return scan, model.warning_for_scan(files, scan)


def outline_of(model: Classifier, files: Files, scan: Scan) -> Outline:
    structures = Structures(model.classes, model.spec.mask_values)
    return Outline(scan, write_mask(structures, files, scan.canvas, model.network.segment(scan)))


def write_outlines(
    model: Classifier,
    paths: Sequence[Path],
    output: TextIO,
    folder: Path,
    reading: ReadOptions,
    always_answer: bool = False,
) -> int:
    """Write a CSV row for every readable example, and its mask in `folder`. Then name those that were not.

    Return how many rows have a warning. Those have no mask and no sizes, unless `always_answer` is set.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another --out for the masks.")
    problems: list[str] = []
    roots = [path for path in paths if path.is_dir()]
    sources = [
        source
        for source in sources_at(paths, reading, model.spec.scope, problems)
        if not any(place_of(source).is_relative_to(root) and is_mask(place_of(source), root) for root in roots)
    ]
    sources = _without_further_channels(sources)
    if not sources:
        raise listed(f"There are no images in {', '.join(map(str, paths))}.", problems)
    folder.mkdir(parents=True, exist_ok=True)
    rows, warned = csv.writer(output, lineterminator="\n"), 0
    rows.writerow(["file", "label", *map(as_text, model.classes), "measured_in", "mask", "warning"])
    for source in sources:
        files, cells = Files(source), [""] * (len(model.classes) + 3)
        try:
            scan, warning = scan_of(model, files)
            if always_answer or not warning:
                cells = _saved(outline_of(model, files, scan), source, folder)
        except ImageError as error:
            problems.append(str(error))
            continue
        warned += bool(warning)
        rows.writerow([as_text(str(place_of(source))), *cells, as_text(warning)])
        output.flush()
    if problems:
        raise listed("These files got no prediction:", problems)
    return warned


def _saved(found: Outline, source: Source, folder: Path) -> list[str]:
    """Write the mask, and return its row's cells from the label to the mask's path."""
    stem = re.sub(r"(\.nii\.gz|\.[A-Za-z][A-Za-z0-9]+)$", "", place_of(source).name)[:200]
    names = (folder / f"{stem}{f'-{n}' * (n > 1)}_mask{found.mask.extension}" for n in itertools.count(1))
    mask = next(name for name in names if not name.exists())
    write_whole(mask, found.mask.content, private=True)
    if found.mask.note:
        print(harmless(f"{place_of(source)}: {found.mask.note}"), file=sys.stderr)
    sizes = (f"{size:.7g}" for size in found.sizes.values())
    return [as_text(found.label), *sizes, found.unit, as_text(str(mask))]


def _without_further_channels(sources: Sequence[Source]) -> list[Source]:
    """Leave out CASE_0001 beside CASE_0000, and say so. A model learns from first channels alone."""
    places = {place_of(source) for source in sources}
    # Cases and slices are numbered in the same way, but go on past 9, or have no other number in their names.
    long_runs = {path.with_name(path.name.replace("_0010.", "_0000.")) for path in places if "_0010." in path.name}
    firsts = places - long_runs
    further = {
        path
        for path in places
        if first_channel(path) in firsts
        and (in_nnunet_folder(path) or is_volume_file(path))
        and re.search("[0-9]", case_of(path))
    }
    if further:
        print(harmless(f"Left out: {len(further):,} further channels, such as {min(further)}."), file=sys.stderr)
    return [source for source in sources if place_of(source) not in further]
