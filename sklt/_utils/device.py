"""Selection of the device and the precision."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from .params import check_choice, is_auto

PRECISIONS = ("auto", "float32", "bfloat16")
# torch's CPU and MPS allocators raise a plain RuntimeError. Its text differs on Windows.
_ALLOCATION_FAILURE = "(can't allocate|out of|not enough) memory|bad_alloc|bad allocation"


def is_available(device: torch.device) -> bool:
    if device.type == "cuda":
        indices = _list_usable_gpus()
        return bool(indices) if device.index is None else device.index in indices
    return device.type != "mps" or torch.backends.mps.is_available()


def _list_usable_gpus() -> list[int]:
    # GPUs are counted even where the driver is too old to use them.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [index for index in range(gpu_count) if _has_kernels(index)]


def _has_kernels(gpu_index: int) -> bool:
    """Return whether this build of torch has code for the GPU's compute capability."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # A ROCm build lists no such targets.
    if not targets:
        return True
    capability = tuple(torch.cuda.get_device_capability(gpu_index))
    # A binary ("sm") runs within its major version; PTX ("compute") compiles for any later GPU.
    return any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in targets
    )


def resolve_device(device: Any) -> torch.device:
    """Return the requested device; for "auto", CUDA, then MPS, then the CPU."""
    if is_auto(device):
        device = next(name for name in ("cuda", "mps", "cpu") if is_available(torch.device(name)))
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"Unknown device {device!r}. Use 'auto', 'cpu', 'cuda', 'cuda:1' or 'mps'."
        ) from error
    if not is_available(resolved):
        hint = "Use device='auto'."
        if resolved.type == "cuda" and torch.cuda.is_available() and not _list_usable_gpus():
            hint = (
                f"torch {torch.__version__} has no kernels for this GPU. Install a build that "
                "has them, or use device='cpu'."
            )
        raise ValueError(f"device={device!r} is not available. {hint}")
    if resolved.type == "cuda" and resolved.index is None:
        indices, current_index = _list_usable_gpus(), torch.cuda.current_device()
        # LOCAL_RANK indexes a node's processes; a scheduler may expose one GPU to each.
        if "LOCAL_RANK" in os.environ:
            return torch.device("cuda", indices[int(os.environ["LOCAL_RANK"]) % len(indices)])
        return torch.device("cuda", current_index if current_index in indices else indices[0])
    return resolved


def resolve_precision(precision: str, device: torch.device, is_faster: bool = True) -> str:
    """Return "bfloat16" for "auto" only where it is faster than "float32"."""
    if not is_auto(check_choice("precision", precision, PRECISIONS)):
        return precision
    return "bfloat16" if is_faster and has_bfloat16(device) else "float32"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware computes in bfloat16; emulation is very slow."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and _cpu_has_bfloat16()


@cache
def _cpu_has_bfloat16() -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "ALL"))
    allowed = ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10")
    if not any(name in limit.upper() for name in allowed):
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "float32" or device.type == "meta":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16)


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy host values to `device` without synchronising."""
    tensor = torch.as_tensor(values)
    if tensor.dtype == torch.float64:
        tensor = tensor.float()
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Replace an allocator's error by one that names the parameters to reduce."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_memory_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (has_memory_type or re.search(_ALLOCATION_FAILURE, str(error))):
            raise
        raise MemoryError(
            "Out of memory. In fit, lower batch_size or image_size. To stream the images and "
            "predict in smaller batches: sklearn.set_config(working_memory=64)."
        ) from error
