"""The operator's work with a PACS. The libraries that speak to one are imported only when they are needed."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.places import NODE_FOLDER, home_folder

if TYPE_CHECKING:
    from dopafed_client.pacs.archive import Archive
    from dopafed_client.pacs.exclusions import Exclusions
    from dopafed_client.pacs.pull import Outcome
    from dopafed_client.pacs.store import Store
    from dopafed_common.models.classifier import Classifier

log = logging.getLogger(__name__)

_COLUMNS = "by", "key_column", "patient_column", "sheet"
_FILES = "password_file", "token_file", "ca_file", "certificate", "key"
_VERSION_LENGTH = 16


def pull_data(
    table: Path,
    url: str,
    out: Path,
    columns: Mapping[str, str | None],
    series: Mapping[str, str],
    access: Mapping[str, Any],
    own_ids: bool,
    home: Path | None,
    showing: AbstractContextManager[Progress],
) -> Shown:
    """Fetch a table's exams into `out`. `showing` is entered after any password has been asked for."""
    from dopafed_client.pacs.mirror import opened_mirror
    from dopafed_client.pacs.pull import Pull
    from dopafed_client.pacs.wanted import read_wanted
    from dopafed_common.data.example_types import Series

    _require_known("columns", columns, _COLUMNS)
    wanted, chosen = read_wanted(table, **columns), Series.checked(dict(series), "The series")
    if not home and (home_folder(None) / NODE_FOLDER).exists():
        home = home_folder(None)
    with ExitStack() as stack:
        exclusions = stack.enter_context(closing(_exclusions(home)))
        archive = stack.enter_context(closing(_archive(url, access)))
        mirror, progress = stack.enter_context(opened_mirror(out, home is not None)), stack.enter_context(showing)
        log.info("%s", wanted.words)
        if home is None:
            log.warning("There is no node in %s, so no patient counts as excluded. See --home.", home_folder(None))
        outcome = Pull(archive, wanted, mirror, chosen, exclusions, own_ids).run(progress)
    return _shown(outcome, len(wanted.rows), out)


def _shown(outcome: "Outcome", rows: int, out: Path) -> Shown:
    counts = outcome.counts
    lines = [
        f"Pulled {outcome.rows:,} of {rows:,} rows into {out}. {counts['fetched']:,} series were new, with "
        f"{counts['files']:,} files, and {counts['present']:,} were there already."
    ]
    if outcome.excluded_lines:
        lines.append(f"Rows of excluded patients, which were left out: {len(outcome.excluded_lines):,}.")
    if counts["deleted"]:
        lines.append(
            f"Exams that were pulled before their patient was excluded, and are now deleted: {counts['deleted']:,}."
        )
    if counts["set aside"]:
        lines.append(f"Series that the PACS no longer has, and are now in {out / '.gone'}: {counts['set aside']:,}.")
    if outcome.rows and not outcome.problems:
        lines.append(f"Next: dopafed data check {out}")
    values = {"format": 1, "rows": rows, "pulled_rows": outcome.rows, "excluded_lines": outcome.excluded_lines}
    values |= {key.replace(" ", "_"): counts[key] for key in ("fetched", "present", "files", "set aside", "deleted")}
    return Shown(values | {"problems": outcome.problems}, words="\n".join(lines))


@contextmanager
def storing(
    url: str, access: Mapping[str, Any], model: "Classifier", run_dir: Path, student: bool
) -> Iterator["Store"]:
    """Give a function that sends the answers of a run's model to a PACS."""
    from dopafed_client.pacs.store import Store
    from dopafed_common.inference.prediction import model_path
    from dopafed_common.reports.folder import STUDENT, read_origin

    if not model.spec.example.has_images:
        raise UserError("This model has only columns, so its answers belong to no study in a PACS. Leave out --store.")
    path, name = model_path(run_dir, student), read_origin(run_dir).study
    name += " student" * (path.name == STUDENT)
    name = "not private " * bool(model.warning) + name
    homes = *run_dir.resolve().parents[2:3], home_folder(None)  # A node keeps its runs in HOME/node/runs.
    home = next((one for one in homes if (one / NODE_FOLDER).exists()), None)
    with closing(_exclusions(home)) as exclusions, closing(_archive(url, access)) as archive:
        yield Store(archive, exclusions, model, name, hashlib.sha256(path.read_bytes()).hexdigest()[:_VERSION_LENGTH])


def _exclusions(home: Path | None) -> "Exclusions":
    from dopafed_client.home.folder import NodeHome
    from dopafed_client.pacs.exclusions import Exclusions

    return Exclusions(NodeHome(home_folder(home)) if home else None)


def _archive(url: str, access: Mapping[str, Any]) -> "Archive":
    from dopafed_client.pacs.access import open_archive
    from dopafed_client.pacs.archive import Access

    _require_known("access", access, tuple(Access.__annotations__))
    files = {name: Path(access[name]) for name in _FILES if access.get(name)}
    return open_archive(url, Access(**{**access, **files}))


def _require_known(what: str, given: Mapping[str, object], known: tuple[str, ...]) -> None:
    unknown = [key for key in given if key not in known]
    if unknown:
        raise UserError(f"{what} has no key {unknown[0]!r}. Its keys are {', '.join(known)}.")
