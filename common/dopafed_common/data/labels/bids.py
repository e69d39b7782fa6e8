"""Datasets in the Brain Imaging Data Structure (BIDS).

The scans are sub-LABEL/[ses-LABEL/]anat/sub-LABEL[_KEY-VALUE...]_SUFFIX.nii.gz, or likewise in pet and ct. A subject is
a patient, a session is an exam, and the rest of a scan's name is its channel. The masks lie beside the scans, or in the
same tree under derivatives/PIPELINE. Whatever else a pipeline has made is no example. A pipeline's own folder can be
given as the dataset: its masks then go with its own scans, or if it has none, with the raw ones.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.files import files_under, is_clutter, is_volume_file
from dopafed_common.data.labels import Scans
from dopafed_common.data.labels.cases import stem_of
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.guesses import are_few
from dopafed_common.data.labels.sheets import read_rows
from dopafed_common.data.records import Mask, Row
from dopafed_common.errors import UserError

_DERIVATIVES = "derivatives"
_SCANS = ("anat", "pet", "ct")
_MASK = re.compile("mask|msk|roi|d?seg|segmentation|lesion(mask)?")
_NO_STRUCTURE = re.compile("(brain|head|deface|ribbon)(mask)?|probseg")
_NATIVE = ("", "orig", "native", "individual")
_OTHER_DATA = "files of other kinds than anat, pet and ct, such as func, dwi and fmap"
_Labels = tuple[tuple[str, tuple[int, ...]], ...]


class _File(NamedTuple):
    path: Path
    pipeline: Path
    """The folder that holds its subject's."""
    session: tuple[str, ...]
    """The names of its subject's folder and of its session's."""
    entities: dict[str, str]
    suffix: str

    @property
    def is_mask(self) -> bool:
        return bool(_MASK.fullmatch(self.suffix.casefold()))

    @property
    def space(self) -> str:
        """The space that it was moved to, or an empty text."""
        space = self.entities.get("space", "")
        return "" if space.casefold() in _NATIVE else space

    @property
    def channel(self) -> str:
        kept = [f"{key}-{value}" for key, value in self.entities.items() if key not in ("sub", "ses", "space")]
        return "_".join([*kept, self.suffix])


def scans_in(folder: Path) -> Scans | None:
    """Return the scans of the dataset in a folder, or None if it is not laid out like this."""
    above = folder.parent.parent
    is_pipeline = folder.parent.name == _DERIVATIVES and any(folder.glob("sub-*")) and _is_bids(above)
    if not is_pipeline and not _is_bids(folder):
        return None
    scans = Scans("", patient_origin="the subjects' folders")
    files = list(_files(folder, scans))
    root, masks = folder, [file for file in files if file.is_mask]
    scanned = {file.session for file in files if not file.is_mask}
    if is_pipeline and are_few(len(scanned), len({file.session for file in files})):
        scans.problems.append(
            f"only {len(scanned):,} of the sessions in {folder} have a scan there, which would keep the raw scans of "
            "all the others out; move those scans out of the pipeline's folder"
        )
    if is_pipeline and not scanned:
        root = above
        files = list(_files(root, scans, with_derivatives=False))
    sessions: dict[tuple[str, ...], list[_File]] = defaultdict(list)
    for file in files:
        if not file.is_mask and file.pipeline == root:
            sessions[file.session].append(file)
        elif not file.is_mask:
            scans.left_out["processed copies in derivatives"].append(file.path)
    if not sessions and not scans.problems:
        return None
    if is_pipeline:
        scans.origin = "the pipeline" if root == folder else "the raw dataset"
    scans.words = f"The scans are those of the BIDS dataset in {root}. Each session is an exam."
    tables = (place / "participants.tsv" for place in (folder, above if is_pipeline else folder))
    scans.participants = next((table for table in tables if table.is_file()), None)
    _choose_pipeline(masks, folder, scans)
    by_session: dict[tuple[str, ...], list[_File]] = defaultdict(list)
    for mask in masks:
        by_session[mask.session].append(mask)
    scans.left_out["masks"] += [mask.path for mask in masks if mask.session not in sessions]
    tables_of = _Tables()
    for session, own in sessions.items():
        _add(root.joinpath(*session), own, by_session[session], scans, tables_of)
    return scans


def _is_bids(folder: Path) -> bool:
    if os.path.isfile(folder / "dataset_description.json"):
        return any(path.is_dir() for path in folder.glob("sub-*"))
    return any(any(folder.glob(f"sub-*/{session}{kind}/sub-*")) for session in ("", "ses-*/") for kind in _SCANS)


def _files(root: Path, scans: Scans, with_derivatives: bool = True) -> Iterator[_File]:
    """Yield the scans and the masks of structures, and count the rest as left out."""
    for top in sorted(path for path in root.iterdir() if path.is_dir() and not is_clutter(path.name)):
        if top.name == _DERIVATIVES and not with_derivatives:
            continue
        for path in files_under(top):
            folders = path.parent.relative_to(root).parts
            start = next((place for place, name in enumerate(folders) if name.startswith("sub-")), None)
            if start is None or (start and top.name != _DERIVATIVES) or "sourcedata" in folders:
                scans.left_out["files outside the subjects' folders, such as sourcedata"].append(path)
                continue
            file = _parsed(path, root.joinpath(*folders[:start]), folders[start:])
            kind = _kind_left_out(file, [name for name in folders[start + 1 :] if not name.startswith("ses-")])
            if kind:
                scans.left_out[kind].append(path)
            elif f"sub-{file.entities.get('sub')}" != file.session[0]:
                scans.problems.append(f"{path} is not named after its subject's folder; rename it or move it")
            else:
                yield file


def _parsed(path: Path, pipeline: Path, folders: Sequence[str]) -> _File:
    *parts, last = stem_of(path).split("_")
    entities = {key: value for key, dash, value in (part.partition("-") for part in parts) if dash}
    session = [name for name in folders[1:2] if name.startswith("ses-")]
    if not session and "ses" in entities:
        session = [f"ses-{entities['ses']}"]
    # Some datasets write seg-manual or lesion-manual in the place of a suffix.
    return _File(path, pipeline, (folders[0], *session), entities, last.partition("-")[0])


def _kind_left_out(file: _File, folders: Sequence[str]) -> str:
    is_in_place = folders[0] in _SCANS if folders else file.is_mask
    if not is_in_place or not is_volume_file(file.path):
        return _OTHER_DATA
    names = [file.suffix]
    if file.is_mask:
        names.append(file.entities.get("label") or file.entities.get("desc", ""))
    return "brain masks and probability maps" if any(_NO_STRUCTURE.fullmatch(n.casefold()) for n in names) else ""


def _choose_pipeline(masks: Sequence[_File], folder: Path, scans: Scans) -> None:
    pipelines = sorted({mask.pipeline for mask in masks})
    names = [os.path.relpath(pipeline, folder) for pipeline in pipelines]
    if len(pipelines) > 1:
        scans.mask_problems.append(
            f"there are masks in {' and in '.join(map(repr, names))}; choose one pipeline by giving its folder as the "
            f"data, such as {pipelines[-1]}"
        )
    elif pipelines and pipelines != [folder]:
        scans.mask_origin = f"the masks in {names[0]}"


def _add(place: Path, files: list[_File], masks: list[_File], scans: Scans, labels_of: "_Tables") -> None:
    """Add one session. Of scans in several spaces or runs, those are used that its masks were drawn on."""
    suffixes, spaces = {file.suffix for file in files}, {file.space for file in files}
    # A space such as T1w is that of one of the session's own scans.
    drawn_in = {mask.path: "" if mask.space in suffixes - spaces else mask.space for mask in masks}
    space = min(spaces & set(drawn_in.values()) or spaces)
    fitting = [mask for mask in masks if drawn_in[mask.path] == space]
    others = [mask.path for mask in masks if drawn_in[mask.path] != space]
    scans.left_out["masks"] += [mask.path for mask in fitting]
    scans.left_out["masks in another space"] += others
    runs = {mask.entities["run"] for mask in fitting if "run" in mask.entities}
    used = []
    for file in files:
        is_repeated = sum(other.suffix == file.suffix for other in files) > 1
        if file.space != space or (runs and is_repeated and file.entities.get("run", min(runs)) not in runs):
            scans.left_out["scans in another space or run than the one that is used"].append(file.path)
        else:
            used.append(file)
    try:
        own = _masks(fitting, others, labels_of)
    except UserError as error:
        own = ()
        scans.unfit_masks |= {file.path: str(error) for file in used}
    for file in used:
        subject = file.session[0]
        scans.rows.append(Row(file.path, "", patient=subject, folder=str(place), channels=(file.channel,)))
        scans.masks[file.path] = own
        for name in {subject, subject.removeprefix("sub-"), "/".join(file.session)}:
            scans.cases[name].append(file.path)


def _masks(files: Sequence[_File], others: Sequence[Path], labels_of: "_Tables") -> tuple[Mask, ...]:
    if others and not files:
        raise UserError(
            f"has only a mask in another space, {others[0]}; bring it back to the scan's space, or if its pipeline has "
            "scans in that space too, give the pipeline's folder as the data"
        )
    by_thing: dict[tuple[object, ...], _File] = {}
    for file in files:
        thing = file.entities.get("label") or re.sub("[0-9]+", "", file.entities.get("desc", ""))
        first = by_thing.setdefault(
            (file.pipeline, thing.casefold(), file.entities.get("hemi"), file.entities.get("seg")), file
        )
        if first is not file:
            raise UserError(
                f"has the rival masks {first.path.name} and {file.path.name}; keep one, tell their structures apart "
                "with label-NAME, or name each scan's mask in a column 'mask' of a labels.csv"
            )
    return tuple(Mask(str(file.path), labels=labels_of(file)) for file in files)


class _Tables:
    """A function from a mask to the names of its values, which reads each dseg.tsv once."""

    def __init__(self) -> None:
        self._read = cache(_read_table)
        self._tables_in = cache(lambda folder: sorted(folder.glob("*dseg.tsv")))

    def __call__(self, mask: _File) -> _Labels:
        if mask.suffix != "dseg":
            label = mask.entities.get("label")
            return (("lesion" if label == "L" else label, (1,)),) if label else ()
        # The nearest table counts whose entities the mask has too.
        for folder in (parent for parent in mask.path.parents if parent.is_relative_to(mask.pipeline)):
            tables = [_parsed(path, folder, [""]) for path in self._tables_in(folder) if not is_clutter(path.name)]
            fitting = [table for table in tables if table.entities.items() <= mask.entities.items()]
            if fitting:
                return self._read(max(fitting, key=lambda table: len(table.entities)).path)
        return ()


def _read_table(path: Path) -> _Labels:
    values: dict[str, list[int]] = defaultdict(list)
    try:
        rows = read_rows(path, lambda header: {"index", "name"} <= set(map(bare, header)), None)
        header = [bare(name) for name in next(rows, (0, []))[1]]
        if not header:
            raise UserError(f"{path} needs the columns 'index' and 'name'.")
        for line, cells in rows:
            own = dict(zip(header, (cell.strip() for cell in cells), strict=False))
            index = re.fullmatch(r"([0-9]{1,5})(\.0)?", own.get("index", ""))
            if index and own.get("name"):
                values[own["name"] if int(index[1]) else "background"].append(int(index[1]))
            elif any(own.values()):
                raise UserError(f"In {path}, line {line} should have a whole number as its index, and a name.")
    except (UserError, OSError) as error:
        raise UserError(f"has a mask whose values have no names: {error}") from None
    return tuple((name, tuple(own)) for name, own in values.items())
