"""The resources of one fit: its device, cache and random streams."""

import os
import tempfile
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from .._cache import Cache, InMemoryCache
from .._utils.device import PRECISIONS, resolve_device
from .._utils.distributed import (
    broadcast_from_rank_zero,
    get_rank_and_world_size,
    init_process_group,
)
from .._utils.params import check_choice
from .._utils.seeds import draw_seed


class RandomStream(IntEnum):
    """The keys of `FitContext.create_rng`. Changing a value changes every seeded model."""

    SAMPLER = 1
    VIEWS = 2
    EPOCH = 3
    #: The rows for pixel statistics, the in-distribution score and the divergence check.
    STATISTICS_ROWS = 4
    #: The rows whose features select a backbone, and initialise or refit a head.
    HEAD_ROWS = 5
    TAG_FOLDS = 6
    MOSAICS = 7
    #: The row that represents each draw of a group.
    FRAMES = 8
    CALIBRATION_ROWS = 9


@dataclass(frozen=True)
class FitContext:
    """Where a fit runs, what it may reuse, and its seed."""

    device: torch.device
    precision: str
    seed: int
    cache: Cache | None
    checkpoint: Path | None
    verbose: Any
    #: The `time.perf_counter` at the start of the fit.
    start_time: float

    @classmethod
    def from_params(cls, params: Any, reuses_features: bool, start_time: float) -> Self:
        """Return the context for `params`. Under `torchrun`, every rank must call this.

        With `reuses_features`, each image is embedded once even without `memory`.
        """
        check_choice("precision", params.precision, PRECISIONS)
        cache, device = Cache.from_memory(params.memory), resolve_device(params.device)
        checkpoint = None if params.checkpoint is None else Path(params.checkpoint).expanduser()
        # Stored results are keyed by the seed, so they need a fixed one.
        needs_fixed_seed = params.random_state is None and (cache or checkpoint)
        init_process_group(device)
        if checkpoint and get_rank_and_world_size()[0] == 0:
            _check_checkpoint_directory(checkpoint)
        seed = broadcast_from_rank_zero(draw_seed(0 if needs_fixed_seed else params.random_state))
        if cache is None and reuses_features:
            cache = InMemoryCache()
        return cls(device, params.precision, seed, cache, checkpoint, params.verbose, start_time)

    def create_rng(self, *key: int) -> np.random.Generator:
        """Return an independent random generator for each `key`."""
        return np.random.default_rng([self.seed, *key])


def _check_checkpoint_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"0")
            os.fsync(file.fileno())
    except OSError as error:
        raise ValueError(
            f"Cannot write to checkpoint={str(directory)!r}: {error.strerror}. Pass a writable "
            "directory with free space, or checkpoint=None."
        ) from error
