"""One fit over several processes under `torchrun`. In one process, these do nothing."""

import atexit
import os
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def init_process_group(device: torch.device) -> None:
    """Initialise the default process group, if `torchrun` started this process."""
    launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    if launched and not dist.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def get_rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def broadcast_from_rank_zero[T](value: T) -> T:
    """Return rank 0's value."""
    objects = [value]
    if get_rank_and_world_size()[1] > 1:
        dist.broadcast_object_list(objects)
    return objects[0]


def gather_from_ranks[T](value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    values = [value] * get_rank_and_world_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def check_ranks_match(key: Callable[[], str]) -> None:
    if get_rank_and_world_size()[1] > 1 and len(set(gather_from_ranks(key()))) > 1:
        raise ValueError(
            "The ranks received different data or parameters. Under torchrun, "
            "pass all of X and y on every rank: fit shards them."
        )


def average_over_ranks(values: torch.Tensor) -> torch.Tensor:
    world_size = get_rank_and_world_size()[1]
    if world_size > 1:
        dist.all_reduce(values)
    return values / world_size


def broadcast_tensors(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite the tensors with rank 0's values."""
    if get_rank_and_world_size()[1] > 1:
        for tensor in tensors:
            # A broadcast needs contiguous memory, and weights may be channels-last.
            values = tensor.detach().contiguous()
            dist.broadcast(values, 0)
            tensor.detach().copy_(values)


def wrap_data_parallel(module: nn.Module) -> Callable[..., Any]:
    """Return the module's forward pass, with gradients averaged over the ranks."""
    if get_rank_and_world_size()[1] == 1:
        return module.__call__
    weights = list(module.parameters())

    # The wrapper waits for the gradient of every weight that was trainable when it was built,
    # so it is rebuilt whenever a callback freezes or unfreezes one.
    @lru_cache(maxsize=1)
    def wrap_module(requires_grad: tuple[bool, ...]) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module)

    return lambda *inputs: wrap_module(tuple(w.requires_grad for w in weights))(*inputs)
