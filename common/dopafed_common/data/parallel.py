"""Work on several threads, in order, with little in memory at once. The decoders release Python's lock."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from joblib import cpu_count

T = TypeVar("T")

CORES: int = cpu_count()
"""The cores that this process may use, by its affinity and by its container's quota."""
THREADS = min(CORES, 8)
# Jobs are read ahead up to the first size; and up to the second, if that is needed to give each thread one.
_BYTES_AHEAD, _MAX_BYTES_AHEAD = 2**27, 2**29
_GROUP, _GROUP_BYTES = 16, 2**17


def in_parallel(jobs: Iterable[tuple[int, Callable[[], T]]], threads: int | None = None) -> Generator[T, None, None]:
    """Yield the results of `jobs` in order.

    Each job comes with the number of bytes that it holds. The iterable itself is advanced on the caller's thread.
    """
    threads = threads or THREADS
    if threads == 1:
        yield from (job() for _, job in jobs)
        return
    pool = ThreadPoolExecutor(threads)
    ahead: deque[tuple[int, Future[list[T]]]] = deque()
    try:
        for size, group in _grouped(jobs):
            ahead.append((size, pool.submit(lambda own: [job() for job in own], group)))
            while _is_full([held for held, _ in ahead], threads):
                yield from ahead.popleft()[1].result()
        while ahead:
            yield from ahead.popleft()[1].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _is_full(sizes: list[int], threads: int) -> bool:
    max_bytes = _BYTES_AHEAD if len(sizes) > threads else _MAX_BYTES_AHEAD
    return len(sizes) > 4 * threads or sum(sizes) > max_bytes


def _grouped(jobs: Iterable[tuple[int, Callable[[], T]]]) -> Iterator[tuple[int, list[Callable[[], T]]]]:
    """Yield small jobs in groups, since handing a job to a thread takes as long as decoding a small image."""
    total, group = 0, []
    for size, job in jobs:
        group.append(job)
        total += size
        if len(group) == _GROUP or total >= _GROUP_BYTES:
            yield total, group
            total, group = 0, []
    yield total, group
