"""The progress bar."""

import multiprocessing
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from .params import check_choice, is_auto

_DELAY_SECONDS = 2.0
_phase: ContextVar[str | None] = ContextVar("phase", default=None)


@contextmanager
def label_progress_bars(name: str) -> Iterator[None]:
    """Label the progress bars created in the block with `name`."""
    token = _phase.set(name)
    try:
        yield
    finally:
        _phase.reset(token)


def create_progress_bar(verbose: Any, label: str, total: int, unit: str, done: int = 0) -> tqdm:
    """Return a bar that clears itself, so that only one shows at a time."""
    is_automatic = is_auto(check_choice("verbose", verbose, ("auto", False, True, 2)))
    # Notebooks paint stderr red, and a text bar needs no widget package.
    in_notebook = "ipykernel" in sys.modules and hasattr(sys.stdout, "parent_header")
    stream = sys.stdout if in_notebook else sys.stderr
    is_interactive = (
        (in_notebook or (stream is not None and stream.isatty()))
        and multiprocessing.parent_process() is None
        and threading.current_thread() is threading.main_thread()
    )
    return tqdm(
        desc=_phase.get() or label,
        total=total,
        initial=done,
        unit=unit,
        file=stream,
        disable=not (is_interactive if is_automatic else verbose),
        delay=_DELAY_SECONDS if is_automatic else 0,
        leave=not is_automatic,
        mininterval=0.5,
        dynamic_ncols=not in_notebook,
    )
