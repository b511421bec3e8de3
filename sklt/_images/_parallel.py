"""Threads for decoding. Processes are no option: joblib's and Dask's workers cannot start them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

_PREFETCH_DEPTH = 2
# A prefetch thread uses its caller's thread count. torch gives a new thread the count that was
# last set anywhere, which a `DataLoader` with `pin_memory=True` leaves at 1.
_inherited = threading.local()


def _get_thread_count() -> int:
    return getattr(_inherited, "thread_count", None) or torch.get_num_threads()


@cache
def _get_thread_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return a persistent pool. A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(thread_count, "sklt")


def map_in_threads[T](function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Map over as many threads as torch uses, which joblib lowers in its workers."""
    pending = deque(enumerate(items))
    results: list[Any] = [None] * len(pending)

    def process_items() -> None:
        try:
            while True:
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            # After an error or an interrupt, this stops the other threads.
            pending.clear()

    # One task for each thread, since a future for each item would add work under the GIL.
    thread_count = _get_thread_count()
    pool = _get_thread_pool(os.getpid(), thread_count)
    futures = [pool.submit(process_items) for _ in range(min(thread_count, len(pending)) - 1)]
    try:
        # The caller is one of the threads, so a nested call cannot deadlock on a busy pool.
        process_items()
    finally:
        futures = [future for future in futures if not future.cancel()]
        wait(futures)
    for future in futures:
        future.result()
    return results


def map_with_prefetch[T](function: Callable[[Any], T], items: list[Any]) -> Iterator[T]:
    """Yield `function(item)` for each item, while one thread computes the next few."""
    if len(items) < 2:
        yield from map(function, items)
        return
    producer = ThreadPoolExecutor(
        1, "sklt-prefetch", setattr, (_inherited, "thread_count", _get_thread_count())
    )
    try:
        queue = deque(producer.submit(function, item) for item in items[:_PREFETCH_DEPTH])
        for item in items[_PREFETCH_DEPTH:]:
            queue.append(producer.submit(function, item))
            yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        producer.shutdown(cancel_futures=True)
