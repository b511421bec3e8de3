import gc
import os
from functools import cache
from pathlib import Path

import huggingface_hub as hub
import matplotlib
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError
from hypothesis import HealthCheck, settings

from .helpers.drawings import make_patterns

matplotlib.use("agg")
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores; so would the processes that tests start.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

DEVICES = (
    ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
)


@cache
def is_hub_reachable():
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url("timm/resnet18.a1_in1k", "config.json"), timeout=10)
    except HfHubHTTPError as error:
        # These status codes come from a proxy or a firewall.
        return error.response.status_code not in (403, 407, 502, 503, 504)
    # The exception classes depend on the client's HTTP library.
    except Exception:
        return False
    return True


@pytest.fixture(scope="session", autouse=True)
def exclude_imports_from_garbage_collection():
    """Every full collection would otherwise traverse all the imported libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Skip a test that failed to download weights, if the hub is unreachable. Never in CI."""
    report = yield
    is_download_failure = (
        report.failed and "Could not download the weights of '" in report.longreprtext
    )
    if is_download_failure and not os.environ.get("CI") and not is_hub_reachable():
        # Each later download would first retry for most of a minute.
        hub.constants.HF_HUB_OFFLINE = True
        reason = "requires pretrained weights, and the Hugging Face hub cannot be reached"
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], reason)
    return report


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("SKLT_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the data directory of docs/benchmarks.md; set SKLT_DATA")
    return directory


@pytest.fixture
def train():
    return make_patterns()


@pytest.fixture
def test():
    return make_patterns([20, 20, 20], seed=1)
