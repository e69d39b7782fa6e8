"""`predict`: loading a finished model, and answering for one example after another.

The model reads an example and checks it against its domain. Its task's predictor then turns the outputs into an answer,
and names the columns of the CSV. An example outside the domain gets a warning in place of an answer.
"""

import csv
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.channel_matching import with_missing_channels
from dopafed_common.data.example_types import IMAGE, SLIDE, Scope, Series
from dopafed_common.data.files import archive_images, is_archive, is_in_archive, is_volume_file, iter_files
from dopafed_common.data.instances import Files, Instance
from dopafed_common.data.labels.cases import further_channels
from dopafed_common.data.labels.references import is_mask
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import left_out_words, unlabelled
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import Exam, Source, files_of, place_of
from dopafed_common.data.table_rows import is_table_row, patient_and_exam
from dopafed_common.display import as_text, harmless
from dopafed_common.errors import UserError, listed
from dopafed_common.inputs.backbones.files import BACKBONES
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier, ModelInput
from dopafed_common.places import MODEL, NODE_FOLDER, STUDENT, home_folder
from dopafed_common.storage import write_whole
from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.task import Answer

# These, and the reports, are slow to import, and the answer for one image needs none of them.
if TYPE_CHECKING:
    from dopafed_common.data.masks.writing import MaskFile
    from dopafed_common.reports.weight_maps import Weights

_DEFAULT_MASK_FOLDER = Path("predicted-masks")
_DEFAULT_MAP_FOLDERS = {SLIDE.name: Path("heat-maps")}
"""The other example types get a map only if a folder is given."""


def load_model(run_dir: str | os.PathLike[str], *, student: bool = False, device: str = "cpu") -> Classifier:
    """Return the model in a run folder. It has `classes`, and `predict(paths)` gives a probability for each.

    With `student`, or if the run has nothing else, it is the distilled student.
    """
    return Classifier.open(model_path(Path(run_dir), student), machine_beside(Path(run_dir), device))


def machine_beside(run_dir: Path, device: str = "cpu") -> Machine:
    """Return this machine's settings, with the backbones that a node keeps beside its runs if it cannot fetch them."""
    stores = run_dir.resolve().parent.parent / BACKBONES, home_folder(None) / NODE_FOLDER / BACKBONES
    return Machine(device=device, backbones=next((store for store in stores if store.is_dir()), None))


def model_path(run_dir: Path, student: bool = False) -> Path:
    """Return the file of a run's model, or of its student if that is asked for or is all that the run has."""
    found = [run_dir / name for name in (MODEL, STUDENT) if (run_dir / name).is_file()]
    if not found:
        raise UserError(f"{run_dir} has no {MODEL} and no {STUDENT}. Give the folder of a finished run.")
    if student and found[-1].name != STUDENT:
        raise UserError(f"{run_dir} has no student. Use its model, or make a run with --distill.")
    return found[-1] if student else found[0]


class Prediction(NamedTuple):
    """What a model made of one example."""

    example: ModelInput
    answer: Answer | None = None
    """It is None for an example that has a warning, unless the caller asked for an answer anyway."""
    most_important: Instance | None = None
    """The image, slice, region or tile that mattered most."""
    weights: "Weights | None" = None
    """Each instance's share in the answer, if the model pools by its own scores."""


def predict_example(model: Classifier, example: ModelInput, always_answer: bool = False) -> Prediction:
    """Return the model's answer for an example that it has read. Raise ImageError if the example is unfit."""
    if example.warning and not always_answer:
        return Prediction(example)
    outputs = model.outputs(example)
    answer = model.task.predictor.answer(outputs, model.classes)
    if not model.pools_instances:
        return Prediction(example, answer)
    from dopafed_common.reports.weight_maps import weights_behind

    weights = weights_behind(model, example, outputs, answer)
    if weights is None:
        return Prediction(example, answer, _most_important(model, example))
    return Prediction(example, answer, example.instances[int(weights.argmax())], weights)


def _most_important(model: Classifier, example: ModelInput) -> Instance:
    """Return the instance that speaks most for the answer, where a fixed pooling gives all the same weight.

    That is the instance without which the likeliest class's probability falls furthest, or without which any other
    kind of answer moves most. In a volume, the half of its slices that keeps closer to the answer is then taken in its
    place, again and again, until one slice is left.
    """
    instances, rows = example.instances, example.rows
    if len(instances) == 1:
        return instances[0]

    def probabilities(some: Sequence[NDArray[np.float32]]) -> Floats:
        logits = model.logits(model.pooled(some, example.files)[None])
        return model.task.predictor.probabilities(logits.double())[0].numpy()

    def support(some: Sequence[NDArray[np.float32]]) -> float:
        own = probabilities(some)
        return float(own[whole.argmax()] if model.task.labels.are_names else -abs(own - whole).sum())

    whole = probabilities(rows)
    # Of very many volumes, the instances that are kept may all be reformatted ones.
    taken = [place for place, instance in enumerate(instances) if instance.is_as_taken] or range(len(instances))
    place = min(taken, key=lambda place: support([*rows[:place], *rows[place + 1 :]]))
    best = instances[place]
    halves = best.halves()
    while halves:
        supports = [support([*rows[:place], row, *rows[place + 1 :]]) for row in model.inputs_of(halves)]
        best = halves[int(np.argmax(supports))]
        halves = best.halves()
    return best


def write_predictions(
    model: Classifier,
    paths: Sequence[Path],
    output: TextIO,
    attention: Path | None = None,
    reading: ReadOptions = AS_FOUND,
    always_answer: bool = False,
    out: Path | None = None,
    series: str | None = None,
    store: Callable[[ModelInput, Answer], str] | None = None,
) -> int:
    """Write a CSV row for every readable example, and then raise an error that names those that were not.

    A student's attention goes into the folder `attention`, and masks or the pooling's heat maps into `out`. Return
    how many examples are outside the model's domain. Those have no answer, unless `always_answer` is set.

    `series` is a pattern for the description of the DICOM series to use, in place of the model's. `store` is given each
    answer that has no warning, and says what it has done with it. Masks and maps then have no default folder.
    """
    attention_maps = AttentionFolder(model, attention) if attention else None
    problems: list[str] = []
    scope = model.spec.scope
    if series is not None:
        chosen = Series.checked(dict(scope.series or ()) | {"description": series.strip()}, "--series")
        scope = replace(scope, series=chosen)
    sources = _sources_at(paths, reading, scope, problems)
    further = ["exam", "most_important"] if model.pools_instances else []
    if not model.spec.example.has_images:
        further = ["patient", "exam"]
    if model.task.labels.are_masks:
        out, further = out or (None if store else _DEFAULT_MASK_FOLDER), ["measured_in"]
        if out:
            require_empty(out, "--out for the masks")
            further.append("mask")
        sources = _without_masks_and_channels(sources, paths)
    elif model.has_pooling_weights:
        out = out or (None if store else _DEFAULT_MAP_FOLDERS.get(model.spec.per))
        if out:
            further.append("heat_map")
            sources = (one for one in sources if files_of(one)[0].parent.resolve() != out.resolve())
    elif out:
        raise UserError(
            "--out is for the masks of a segmentation model, or the heat maps of one with soft-max pooling. This "
            "model's answers go to standard output."
        )
    if attention:  # The maps may lie in a folder that is still to be read.
        sources = (one for one in sources if files_of(one)[0].parent.resolve() != attention.resolve())
    further += ["stored"] * bool(store)
    first = next(sources, None)
    if first is None:
        raise listed(f"There are no images in {', '.join(map(str, paths))}.", problems)
    predictor, rows, warned = model.task.predictor, csv.writer(output, lineterminator="\n"), 0
    columns = predictor.columns(model.classes)
    rows.writerow(["file", "label", *map(as_text, columns), *further, "warning"])
    predictions = _predictions(model, chain([first], sources), always_answer, problems)
    for example, answer, most_important, weights in predictions:
        source = example.files.source
        cells, texts = [""] * (1 + len(columns)), _names_of(source)
        warning = with_missing_channels(example.warning, source)
        if store and answer and not warning:
            try:
                texts["stored"] = store(example, answer)
            except ImageError as error:
                problems.append(str(error))
        if answer:
            # A negative number is no formula, and should stay a number in a spreadsheet.
            label = answer.label if re.fullmatch(r"-[0-9.]+", answer.label) else as_text(answer.label)
            cells = [label, *(format(answer.values[name], predictor.style) for name in columns)]
            texts |= answer.details
            if most_important:
                texts["most_important"] = most_important.name
            if answer.mask and out:
                texts["mask"] = str(_save_mask(answer.mask, source, out))
            if weights is not None and out:
                texts["heat_map"] = str(_save_heat_map(model, example, weights, out))
            if attention_maps:
                attention_maps.add(source, example.inputs)
        ending = [*(texts.get(name, "") for name in further), warning]
        rows.writerow([as_text(str(_named(source))), *cells, *map(as_text, ending)])
        output.flush()
        warned += bool(example.warning)
    if problems:
        raise listed(f"These files got no prediction{', or it was not stored' * bool(store)}:", problems)
    return warned


def _predictions(
    model: Classifier, sources: Iterable[Source], always_answer: bool, problems: list[str]
) -> Iterator[Prediction]:
    """Yield each example's prediction, or add to `problems`. Images are decoded a little ahead, on several threads."""

    def decoded(files: Files) -> tuple[Files, Sequence[Instance] | ImageError]:
        try:
            return files, model.decode(files)
        except ImageError as error:
            return files, ImageError(str(error))  # Without the traceback, which holds the file.

    jobs = ((_bytes_held(model, source), partial(decoded, Files(source))) for source in sources)
    for files, instances in in_parallel(jobs, model.spec.input.per.threads):
        if isinstance(instances, ImageError):
            problems.append(str(instances))
            continue
        try:
            yield predict_example(model, model.read(files, instances), always_answer)
        except ImageError as error:
            problems.append(str(error))


def _bytes_held(model: Classifier, source: Source) -> int:
    size = 12 * model.spec.image_size**2
    with suppress(OSError):
        size += files_of(source)[0].stat().st_size
    return size


def require_empty(folder: Path, option: str) -> None:
    """Refuse a folder for output that has something in it already. `option` is how the user chooses another."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Choose another {option}.")


def _save_mask(mask: "MaskFile", source: Source, folder: Path) -> Path:
    path = _saved(mask.content, source, folder, f"mask{mask.extension}")
    if mask.note:
        print(harmless(f"{place_of(source)}: {mask.note}"), file=sys.stderr)
    return path


def _save_heat_map(model: Classifier, example: ModelInput, weights: "Weights", folder: Path) -> Path:
    from dopafed_common.reports.weight_maps import weight_map

    content = io.BytesIO()
    weight_map(model, example, weights).save(content, "PNG")
    return _saved(content.getvalue(), example.files.source, folder, "heat_map.png")


def _saved(content: bytes, source: Source, folder: Path, ending: str) -> Path:
    """Write a file under its example's name, with a number if that name is taken, and return its path."""
    stem = re.sub(r"(\.nii\.gz|\.[A-Za-z][A-Za-z0-9]+)$", "", _named(source).name)[:200]
    path, number = folder / f"{stem}_{ending}", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}_{ending}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be made ({error.strerror}). Choose another --out.") from None
    write_whole(path, content, private=True)
    return path


class AttentionFolder:
    """The folder of `predict --attention`."""

    def __init__(self, student: Classifier, folder: Path) -> None:
        if not student.has_attention:
            raise UserError("This model is a cnn or an adapted one, which has no attention. Leave out --attention.")
        require_empty(folder, "--attention")
        self._student = student
        self._folder = folder
        self._count = 0

    def add(self, source: Source, inputs: NDArray[np.float32]) -> None:
        """Write the next map. Its name starts with its number, since images in two folders can share a name."""
        from dopafed_common.reports.overlays import draw_attention

        self._count += 1
        content = io.BytesIO()
        draw_attention(self._student, source, inputs).save(content, "PNG")
        write_whole(self._folder / f"{self._count:04}-{place_of(source).stem[:50]}.png", content.getvalue())


def _sources_at(paths: Sequence[Path], reading: ReadOptions, scope: Scope, problems: list[str]) -> Iterator[Source]:
    """Yield the examples at these paths. Plain images need no listing, so their rows begin at once."""
    missing = [str(path) for path in paths if not path.exists() and not is_in_archive(path)]
    if missing:
        raise listed("There is nothing at:", missing)
    if scope.per and scope.per.name == IMAGE.name and not (scope.series or scope.covariates):
        yield from (file for path in paths for file in _images_at(path))
        return
    for listing in unlabelled(paths, reading, scope):
        for words in left_out_words(listing):
            print(harmless(words), file=sys.stderr)
        problems += listing.problems
        yield from (record.path for record in listing.records)


def _images_at(path: Path) -> Iterable[Path]:
    if is_archive(path):
        return chain(*archive_images(path).values())
    return map(Path, iter_files(path)) if path.is_dir() else [path]


def _without_masks_and_channels(found: Iterable[Source], paths: Sequence[Path]) -> Iterator[Source]:
    """Leave out masks, and also CASE_0001 beside CASE_0000, since a model without channels learns from the first."""
    roots = [path for path in paths if path.is_dir()]
    sources = [
        source
        for source in found
        if not any(place_of(source).is_relative_to(root) and is_mask(place_of(source), root) for root in roots)
    ]
    further = further_channels({place_of(source) for source in sources if not _has_channels(source)})
    if further:
        print(harmless(f"Left out: {len(further):,} further channels, such as {min(further)}."), file=sys.stderr)
    return (source for source in sources if place_of(source) not in further)


def _names_of(source: Source) -> dict[str, str]:
    """Return the cells that say which example a row of the output is about."""
    first = files_of(source)[0]
    if is_table_row(first):
        return dict(zip(("patient", "exam"), patient_and_exam(first), strict=True))
    return {"exam": source.name}


def _named(source: Source) -> Path:
    """Return the path that stands for an example. The channels of many cases may share one folder."""
    files = files_of(source)
    if is_table_row(files[0]):
        return files[0].parent
    if _has_channels(source) and len(files) > 1 and all(map(is_volume_file, files)):
        return place_of(source) / Path(source.name).name
    return place_of(source)


def _has_channels(source: Source) -> bool:
    return isinstance(source, Exam) and bool(source.declared)
