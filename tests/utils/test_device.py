"""Device selection and allocator errors, with a mocked CUDA runtime."""

import pytest
import torch

from sklt._utils.device import explain_out_of_memory, resolve_device


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mock_gpus(capabilities, targets):
        monkeypatch.delenv("LOCAL_RANK", raising=False)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)

    return install_mock_gpus


@pytest.mark.parametrize(
    ("capabilities", "targets", "expected"),
    [
        ([(7, 0)], "sm_75 sm_80 compute_90", "cpu"),
        ([(8, 9)], "sm_75 sm_80", "cuda:0"),
        ([(12, 0)], "sm_80 sm_90a", "cpu"),
        ([(12, 0)], "sm_80 compute_90", "cuda:0"),
        ([(6, 0), (10, 0)], "sm_75 sm_100", "cuda:1"),
        ([(9, 4)], "gfx90a gfx942", "cuda:0"),
    ],
)
def test_auto_skips_gpus_without_kernels(mock_gpus, capabilities, targets, expected):
    mock_gpus(capabilities, targets)
    assert str(resolve_device("auto")) == expected


def test_explicit_gpu_without_kernels_raises(mock_gpus):
    mock_gpus([(6, 0)], "sm_75")
    with pytest.raises(ValueError, match="no kernels for this GPU"):
        resolve_device("cuda")


@pytest.mark.parametrize("message", ["DefaultCPUAllocator: not enough memory", "bad allocation"])
def test_windows_allocator_error_becomes_memory_error(message):
    with pytest.raises(MemoryError, match="batch_size"), explain_out_of_memory():
        raise RuntimeError(message)
