"""`predict` with a model that outlines."""

import csv
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO, cast

from dopafed.tools.outlining.mask_files import mask_file
from dopafed.tools.prediction import sources_at
from dopafed_common.data.labels.strays import is_mask
from dopafed_common.data.limits import ImageError
from dopafed_common.data.outlines.structures import Flags
from dopafed_common.data.pieces import Files
from dopafed_common.data.reading import Reading
from dopafed_common.data.sources import place_of
from dopafed_common.errors import UserError, listed
from dopafed_common.inputs.outlined import OutlineReader
from dopafed_common.inputs.scans import Scan
from dopafed_common.models.classifier import Classifier
from dopafed_common.storage import write_whole
from dopafed_common.terminal import as_text


@dataclass(frozen=True)
class Outline:
    scan: Scan
    flags: Flags
    sizes: dict[str, float]
    unit: str

    @property
    def label(self) -> str:
        return "|".join(name for name, size in self.sizes.items() if size)


def outline_of(model: Classifier, files: Files) -> Outline:
    scan = cast(OutlineReader, model.reader).example(files)
    flags = model.network.outline(scan)
    sizes, units = zip(*(scan.canvas.size_of(flags >> n & 1 == 1) for n in range(len(model.classes))), strict=True)
    return Outline(scan, flags, dict(zip(model.classes, sizes, strict=True)), units[0])


def write_outlines(model: Classifier, paths: Sequence[Path], output: TextIO, folder: Path, reading: Reading) -> None:
    """Write a CSV row for every readable example, and its mask in `folder`. Then name those that were not."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another --out for the masks.")
    problems: list[str] = []
    roots = [path for path in paths if path.is_dir()]
    sources = [
        source
        for source in sources_at(paths, reading, model.spec.scope, problems)
        if not any(place_of(source).is_relative_to(root) and is_mask(place_of(source), root) for root in roots)
    ]
    if not sources:
        raise listed(f"There are no images in {', '.join(map(str, paths))}.", problems)
    folder.mkdir(parents=True, exist_ok=True)
    rows = csv.writer(output, lineterminator="\n")
    rows.writerow(["file", "label", *map(as_text, model.classes), "measured_in", "mask"])
    for source in sources:
        try:
            found = outline_of(model, files := Files(source))
            extension, content = mask_file(model, files, found.scan.canvas, found.flags)
        except ImageError as error:
            problems.append(str(error))
            continue
        stem = re.sub(r"(\.nii\.gz|\.[A-Za-z][A-Za-z0-9]+)$", "", place_of(source).name)[:200]
        names = (folder / f"{stem}{f'-{n}' * (n > 1)}_mask{extension}" for n in itertools.count(1))
        write_whole(mask := next(name for name in names if not name.exists()), content, private=True)
        sizes = (f"{size:.7g}" for size in found.sizes.values())
        rows.writerow([as_text(str(place_of(source))), as_text(found.label), *sizes, found.unit, as_text(str(mask))])
        output.flush()
    if problems:
        raise listed("These files got no prediction:", problems)
