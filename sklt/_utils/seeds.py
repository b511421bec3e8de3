"""Seeds, and the global random states that torch layers and users' code draw from."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

_LOCK = threading.RLock()


def draw_seed(random_state: Any) -> int:
    """Return an integer seed, by scikit-learn's rules for `random_state`."""
    return int(check_random_state(random_state).randint(2**31))


def seed_params(estimator: Any, rng: np.random.Generator, overwrite: bool = False) -> Any:
    """Seed each `random_state` parameter that is None, or all of them with `overwrite`."""
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    for name, value in params.items():
        if name.endswith("random_state") and (overwrite or value is None):
            estimator.set_params(**{name: int(rng.integers(2**31))})
    return estimator


@contextmanager
def fork_random_state(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global random states within the block, then restore them."""
    stack = ExitStack()
    with _LOCK:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type in ("cuda", "mps"):
            gpu = torch.get_device_module(device)
            stack.callback(gpu.set_rng_state, gpu.get_rng_state(device), device)
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                gpu.manual_seed(seed)
    try:
        yield
    finally:
        with _LOCK:
            stack.close()


@contextmanager
def fork_random_state_exclusively(seed: int) -> Iterator[None]:
    """As `fork_random_state`, while fits in other threads wait: for drawing initial weights."""
    with _LOCK, fork_random_state(seed):
        yield
