"""Images per second: beside stock skorch, beside a bare loop, and without bfloat16."""

import os

import numpy as np
import torch
import torch.nn.functional as F

from sklt import LongTailImageClassifier
from sklt.backbones import FastNet, ResNet

from ..helpers.estimators import run_python
from .common import convert_to_floats, create_stock_resnet18, measure_seconds, print_row

BATCH = 128
ROUNDS = 3


def _load_shuffled(bench, n_rows):
    X, y, _, _ = bench.load_cifar(10)
    rows = np.random.default_rng(0).permutation(len(y))[:n_rows]
    return X[rows], y[rows].astype(np.int64)


def _create_sgd_classifier(backbone):
    return LongTailImageClassifier(
        backbone, optimizer="sgd", batch_size=BATCH, max_epochs=1, augment=None
    )


def _compare_rates(name, peer, theirs, ours):
    """Time `(function, image_count)` pairs alternately, so that background load affects both."""
    speeds = [
        [n / measure_seconds(function) for function, n in (theirs, ours)] for _ in range(ROUNDS)
    ]
    other, own = np.max(speeds, 0)
    print_row(name, f"{peer} {other:.0f} images/s", f"sklt {own:.0f}", f"{own / other:.2f}×")


def compare_with_skorch(bench, n_batches=16):
    X, y = _load_shuffled(bench, n_batches * BATCH)
    ours = _create_sgd_classifier("resnet18").fit(X[:BATCH], y[:BATCH])
    # Stock skorch keeps its network between calls, so fewer batches measure it.
    peer_count = min(len(y), 4 * BATCH)
    floats = convert_to_floats(X)
    stock = create_stock_resnet18(ours.recipe_.device).fit(floats[:BATCH], y[:BATCH])
    _compare_rates(
        f"resnet18 training, {ours.recipe_.precision}",
        "skorch",
        (lambda: stock.partial_fit(floats[:peer_count], y[:peer_count]), peer_count),
        (lambda: ours.fit(X, y), len(y)),
    )
    _compare_rates(
        f"resnet18 prediction, {ours.recipe_.precision}",
        "skorch",
        (lambda: stock.predict_proba(floats[:peer_count]), peer_count),
        (lambda: ours.predict_proba(X), len(y)),
    )


def compare_with_bare_loop(bench):
    for backbone, n_batches in [(ResNet(18), 12), (FastNet(), 64)]:
        X, y = _load_shuffled(bench, n_batches * BATCH)
        ours = _create_sgd_classifier(backbone).fit(X[:BATCH], y[:BATCH])
        bare = _create_bare_epoch(backbone, X, y, ours.recipe_)
        whole_fit = (lambda ours=ours, X=X, y=y: ours.fit(X, y), len(y))
        _compare_rates(f"{backbone} training", "bare loop", (bare, len(y)), whole_fit)


def _create_bare_epoch(backbone, X, y, recipe):
    """Return an epoch with everything ready: the same layers, layout and precision."""
    device, layout = torch.device(recipe.device), torch.channels_last
    images = torch.from_numpy(convert_to_floats(X)).to(device, memory_format=layout).split(BATCH)
    labels = torch.from_numpy(y).to(device).split(BATCH)
    body = backbone.body((3, 32, 32)).to(device, memory_format=layout)
    network = torch.nn.Sequential(body, torch.nn.Linear(body(images[0]).shape[1], 10).to(device))
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, fused=True)

    def run_epoch():
        for batch, targets in zip(images, labels):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, recipe.precision == "bfloat16"):
                loss = F.cross_entropy(network(batch), targets)
            loss.backward()
            optimizer.step()

    return run_epoch


def measure_without_bfloat16(bench):
    """In a separate process, since oneDNN reads its limit once."""
    code = (
        "from pathlib import Path; from tests.benchmarks import common, throughput; "
        f"bench = common.Bench(Path({str(bench.data.resolve())!r}), [], None); "
        "throughput.compare_with_skorch(bench, 6)"
    )
    limits = {"ONEDNN_MAX_CPU_ISA": "AVX2", "CUDA_VISIBLE_DEVICES": ""}
    print(run_python("-c", code, env=os.environ | limits).stdout, end="")


PARTS = [compare_with_skorch, compare_with_bare_loop, measure_without_bfloat16]
