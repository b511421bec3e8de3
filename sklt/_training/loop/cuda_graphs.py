"""The calls to CUDA's stream and graph APIs."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


class CudaGraphs:
    """The graphs of one training stage. They share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def is_available(device: torch.device) -> bool:
        # A capture takes over the device's random generator, which other threads share.
        in_main_thread = threading.current_thread() is threading.main_thread()
        is_enabled = os.environ.get("SKLT_CUDA_GRAPHS") != "0"
        return device.type == "cuda" and in_main_thread and is_enabled

    @contextmanager
    def use_side_stream(self) -> Iterator[None]:
        """Run the block in order with other work, on the stream that can capture."""
        main, side = torch.cuda.current_stream(self._device), _get_side_stream(self._device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)

    def capture_graph(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        """Capture `function` without running it. Return the graph and its output tensors."""
        try:
            return _capture_graph(function, self._pool)
        except RuntimeError:
            # A failed capture leaves the random generator unusable until one succeeds.
            _capture_graph(lambda: torch.zeros(1, device=self._device), None)
            raise


@cache
def _get_side_stream(device: torch.device) -> Any:
    # One for all fits, since each stream keeps its own workspaces and cached blocks.
    return torch.cuda.Stream(device)


def _capture_graph(function: Callable[[], Any], pool: Any) -> tuple[Any, Any]:
    # Not `torch.cuda.graph`, which waits for the device and empties its cache each time.
    graph, gc_was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
    # Garbage collection that frees an earlier graph would invalidate this capture.
    gc.disable()
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            return graph, function()
        finally:
            graph.capture_end()
    finally:
        if gc_was_enabled:
            gc.enable()
