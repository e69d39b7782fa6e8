"""The failures that are told to a user in words, without a traceback."""

import posixpath
import re
from collections.abc import Iterable, Sequence

MAX_LISTED = 20
_MIN_GROUP = 4
_TOKEN = re.compile(
    r"""
    '[^']*'(?!\w) | "[^"]*"(?!\w)                                    # a quoted value,
    | (?:/|[A-Z]:\\)\S*                                              # or a path,
      (?: (?<!\.\w\w\w)(?<![,;:])                                    # which, unless it has ended,
          (?:[ ](?!(?:is|are|has|have|and|cannot)[ ])[^\s/\\.]+){0,3}  # may go on over a few spaces
          [ ]\S*[/\\.]\w\S*                                          # to a further folder or an extension,
      )*
    | \S+                                                            # or any other word
    """,
    re.VERBOSE,
)
_DETAIL = re.compile(r"""^['"]|[0-9]|[/\\]|\w\.[A-Za-z]{2,4}\b""")


class DopafedError(Exception):
    """A failure whose message names the cause."""


class UserError(DopafedError):
    """A mistake that the user can fix. The message says how."""


class RunError(DopafedError):
    """A run that could not go on."""


class BackboneError(UserError):
    """The backbone raised an error."""


def listed(heading: str, problems: Sequence[str], unlisted: int = 0) -> UserError:
    """Return an error with a line for each cause. `unlisted` counts further problems that are not given."""
    groups = by_cause(problems)
    lines = [f"  - {summary(group, MAX_LISTED)}" for group in groups[:MAX_LISTED]]
    unlisted += sum(map(len, groups[MAX_LISTED:]))
    if unlisted:
        lines.append(f"  ... and {unlisted} more")
    return UserError("\n".join([heading, *lines]))


def grouped(problems: Iterable[str], limit: int | None = None) -> list[str]:
    """Return a line for each cause, which names at most `limit` of its problems."""
    return [summary(group, limit) for group in by_cause(problems)]


def by_cause(problems: Iterable[str]) -> list[list[str]]:
    """Group the problems that differ only in their paths, numbers and quoted values. Small groups are not formed."""
    causes: dict[tuple[str, ...], list[tuple[int, str]]] = {}
    for place, problem in enumerate(problems):
        causes.setdefault(_split(problem)[0], []).append((place, problem))
    groups = []
    for cause, members in causes.items():
        if len(members) >= _MIN_GROUP and any(cause):
            groups.append(members)
        else:
            groups += [[member] for member in members]
    return [[problem for _, problem in group] for group in sorted(groups)]


def summary(group: Sequence[str], limit: int | None = None) -> str:
    """Return the first of one cause's problems in full, and of the others only what differs."""
    if len(group) == 1:
        return group[0]
    details = [_split(problem)[1] for problem in group[:limit]]
    columns = [column for column in zip(*details, strict=True) if len(set(column)) > 1]
    others = [" ".join(own) for own in zip(*map(_shortened, columns), strict=True)][1:]
    if others and len(details) < len(group):
        others.append("...")
    places = f": {'; '.join(others)}" if others else ""
    return f"{group[0]} (and {len(group) - 1:,} more like it{places})"


def _split(problem: str) -> tuple[tuple[str, ...], list[str]]:
    """Return a problem's words, with an empty one for each run of details, and those details."""
    words: list[str] = []
    details: list[str] = []
    for token in _TOKEN.findall(problem):
        if token not in ("line", "lines") and not _DETAIL.search(token):
            words.append(token)
        elif words and not words[-1]:
            details[-1] += f" {token}"
        else:
            words.append("")
            details.append(token)
    return tuple(words), [detail.rstrip(",;:") for detail in details]


def _shortened(details: Sequence[str]) -> list[str]:
    """Return paths without the folder that all of them are in."""
    if not all(detail.startswith("/") for detail in details):
        return list(details)
    folder = posixpath.commonpath([posixpath.dirname(detail) for detail in details])
    return [detail.removeprefix(f"{folder}/") for detail in details]
