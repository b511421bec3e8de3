"""The training step, captured once for each shape of batch and then replayed.

A small network's step is hundreds of tiny kernels, and launching them takes longer than
running them. A graph launches them all at once, but freezes every Python value.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from skorch.callbacks import Callback

from ..._model import Network
from ..._utils.device import to_device
from ..._utils.distributed import get_rank_and_world_size
from ..config import TrainingConfig
from .cuda_graphs import CudaGraphs
from .data_loader import Batch
from .step import TrainingStep
from .user_callbacks import filter_callbacks


def supports_graphs(network: Network, config: TrainingConfig, device: torch.device) -> bool:
    """Return whether `device` has graphs, and no user code would be skipped by a replay."""
    return (
        CudaGraphs.is_available(device)
        and network.encoder.built_in
        and config.loss.supports_cuda_graphs
        and isinstance(config.overrides.get("optimizer", "auto"), str)
        and not any(map(_has_step_hooks, filter_callbacks(config.callbacks)))
        and get_rank_and_world_size()[1] == 1
    )


def _has_step_hooks(callback: Any) -> bool:
    """Return whether a callback may read or change a graph's tensors at every step."""
    cls = callback if isinstance(callback, type) else type(callback)
    hooks = ["on_grad_computed"]
    # Between steps, skorch's callbacks only read the history and set hyperparameters.
    if not cls.__module__.startswith("skorch."):
        hooks += ["on_batch_begin", "on_batch_end"]
    return any(getattr(cls, hook, None) is not getattr(Callback, hook) for hook in hooks)


class _CapturedGraph(NamedTuple):
    graph: Any
    inputs: Batch
    outputs: tuple[torch.Tensor, torch.Tensor]


class GraphedStep:
    """A `TrainingStep` that runs eagerly on the first batch of each shape, and then as a graph."""

    def __init__(
        self, step: TrainingStep, device: torch.device, recapture_each_epoch: bool
    ) -> None:
        self._step, self._recapture_each_epoch = step, recapture_each_epoch
        self._graphs = CudaGraphs(device)
        # A graph reads the learning rates from a tensor, which is filled before each step.
        self._lrs = torch.zeros(len(self._get_param_groups()), device=device)
        self._captured: dict[Any, _CapturedGraph] = {}
        # CUDA frees a memory pool with its last graph, so the latest stale graph is kept.
        self._stale: _CapturedGraph | None = None
        # The keys whose eager step has run since the loss last changed.
        self._warmed_up: set[Any] = set()
        self._loss_inputs: Any = None
        self._capture_failed = False
        for group in self._get_param_groups():
            if "capturable" in group:
                group["capturable"] = True

    def _get_param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._step.optimizers for group in optimizer.param_groups]

    def begin_epoch(self, epoch: int, class_counts: np.ndarray) -> None:
        # A built-in loss depends on the epoch only through the class counts and weights.
        # While those stay the same, so do its tensors and the graphs that read them.
        criterion = self._step.criterion
        state = replace(criterion.state, epoch=epoch, delivered=class_counts)
        weights = criterion.loss.class_weights(state)
        loss_inputs = (class_counts.tobytes(), None if weights is None else weights.tobytes())
        if self._recapture_each_epoch or loss_inputs != self._loss_inputs:
            self._step.begin_epoch(epoch, class_counts)
            self._loss_inputs = loss_inputs
            self._warmed_up.clear()

    def __call__(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        groups = self._get_param_groups()
        self._lrs.copy_(to_device(np.array([group["lr"] for group in groups]), self._lrs.device))
        # Schedulers may also change the momentum, which a graph freezes.
        constants = [v for group in groups for k, v in group.items() if k not in ("params", "lr")]
        key = (tuple(tensor.shape for tensor in batch.get_tensors()), repr(constants))

        if self._capture_failed or key not in self._warmed_up:
            # An eager step comes first, since it creates the optimizers' state.
            self._warmed_up.add(key)
            self._stale = self._captured.pop(key, None) or self._stale
            with self._use_capture_stream():
                return self._step(batch)
        if key not in self._captured:
            self._capture_graph(key, batch.clone())
            return self(batch)
        graph, inputs, (loss, logits) = self._captured[key]
        for static_input, tensor in zip(inputs.get_tensors(), batch.get_tensors()):
            static_input.copy_(tensor)
        graph.replay()
        # The next replay overwrites them.
        return loss.clone(), logits.clone()

    def _capture_graph(self, key: Any, inputs: Batch) -> None:
        try:
            with self._use_capture_stream():
                graph, outputs = self._graphs.capture_graph(lambda: self._step(inputs))
        except RuntimeError as error:
            # A capture computes nothing, so the batch can simply be run again.
            self._capture_failed = True
            warnings.warn(
                f"The training step could not be captured as a CUDA graph, so it runs "
                f"eagerly, which is slower. Cause: {str(error).splitlines()[0]}",
                stacklevel=2,
            )
        else:
            self._captured[key] = _CapturedGraph(graph, inputs, outputs)

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Run the block on the capturing stream, with the learning rates as tensors."""
        groups = self._get_param_groups()
        values = [group["lr"] for group in groups]
        for group, lr in zip(groups, self._lrs):
            group["lr"] = lr
        try:
            with self._graphs.use_side_stream(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This instance was constructed with capturable")
                yield
        finally:
            for group, value in zip(groups, values):
                group["lr"] = value

    def release_memory(self) -> None:
        self._step.release_memory()
        self._captured.clear()
        self._stale = None
        # Nothing else reuses the memory pool of the deleted graphs.
        torch.cuda.empty_cache()
