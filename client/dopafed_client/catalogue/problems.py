"""The records' problems that a study has met since its approval. The worker counts them, and the counts are kept."""

from collections import Counter
from contextlib import suppress
from typing import Literal

from dopafed_client.boundary.entries import Approval
from dopafed_client.boundary.faults import Problem
from dopafed_client.home.folder import PROBLEMS, NodeFolder
from dopafed_common.errors import UserError
from dopafed_common.schema import Document
from dopafed_common.storage import read_document, write_whole


class _Counts(Document):
    format: Literal[1] = 1
    counts: dict[Problem, int]


def keep_problems(home: NodeFolder, digest: str, counts: Counter[Problem]) -> None:
    with suppress(OSError):  # The log has them too.
        write_whole(home.stored_path(PROBLEMS, digest), _Counts(counts=dict(counts)).encoded(), private=True)


def kept_problems(home: NodeFolder, digest: str) -> Counter[Problem]:
    try:
        return Counter(read_document(_Counts, home.stored_path(PROBLEMS, digest)).counts)
    except UserError:
        return Counter()


def problems_of(home: NodeFolder, approval: Approval) -> list[str]:
    counts = +kept_problems(home, approval.digest)
    study, name = approval.study, approval.dataset
    words: dict[Problem, str] = {
        "image": f"{study} could not read {{:,}} of its approved examples, which does not lower its charge. "
        f"If files were renamed or have been put back, run `dopafed node update {name}` and restart the node.",
        "vector": f"In {study}, {{:,}} of the patients' vectors could not be computed, and counted as zero.",
        "teacher": f"In {study}, {{:,}} of the teachers could not be trained, and abstained.",
    }
    return [f"{words[problem].format(count)} The node's log has the causes." for problem, count in counts.items()]
