"""On a GPU: the default path beside a timm loop, and `fastnet` beside airbench.

`--small` runs the same code on tiny models and few images, on any device.
"""

import importlib.util
import os
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torchvision.transforms import v2

from sklt import LongTailImageClassifier
from sklt.backbones import FastNet, FastNetLarge, Pretrained

from .airbench_peer import run_airbench
from .common import (
    HARD_SETS,
    NotMeasured,
    create_stock_resnet18,
    evaluate_estimator,
    measure_seconds,
    print_row,
)
from .jpegs import write_jpegs
from .timm_peer import BATCH_SIZE, measure_decoding_rate, measure_timm_rate

COLUMNS = ("Work", "sklt", "Peer", "Target", "Met")


@cache
def _create_workload(is_small):
    """Return the JPEG files and the model. Its weights are random: they do not affect speed."""
    directory = tempfile.TemporaryDirectory()
    name, side = ("test_vit", 32) if is_small else (Pretrained().name, 224)
    paths, y = write_jpegs(Path(directory.name), 100 if is_small else 20_000)
    weights = Path(directory.name, "weights.safetensors")
    save_file(timm.create_model(name, num_classes=0).state_dict(), weights)
    return SimpleNamespace(
        directory=directory, name=name, side=side, paths=paths, y=y, weights=weights
    )


def _check_device(bench):
    if not (bench.small or torch.cuda.is_available()):
        raise NotMeasured("no CUDA device; --small runs on the CPU")


def _create_classifier(bench, backbone, **params):
    _check_device(bench)
    return LongTailImageClassifier(backbone, random_state=bench.seeds[0], verbose=False, **params)


def _create_pretrained(bench, finetune, **params):
    _check_device(bench)
    work = _create_workload(bench.small)
    backbone = Pretrained(work.name, finetune, work.weights)
    return _create_classifier(bench, backbone, image_size=work.side, **params)


def _create_default(bench, **params):
    if bench.small:
        return _create_pretrained(bench, "auto", **params)
    return _create_classifier(bench, "auto", **params)


def _create_fastnet(bench, cls=FastNet, **params):
    if bench.small:
        return _create_classifier(bench, cls(0.1), **{"max_epochs": 1, "image_size": 8} | params)
    return _create_classifier(bench, cls(), **params)


def _describe_plan(clf):
    recipe = clf.recipe_
    size = "×".join(map(str, recipe.image_size))
    backbone = f"{type(clf.backbone_).__name__} {getattr(clf.backbone_, 'finetune', '')}".strip()
    return f"{backbone}, {size} px, {recipe.max_epochs} epochs"


def _format_result(result):
    return f"{result.balanced_accuracy:.1%} in {result.seconds:.2f} s"


def _print_result(bench, work, ours, peer, target, is_met):
    print_row(
        work, ours, peer, target, "not at this size" if bench.small else "yes" if is_met else "no"
    )


def measure_frozen(bench):
    clf, work = _create_pretrained(bench, "none"), _create_workload(bench.small)
    paths, y = work.paths, work.y
    decoding = measure_decoding_rate(paths)
    peer = measure_timm_rate(work.name, work.side, paths, y, training=False)
    clf.fit(paths[:256], y[:256]).predict_proba(paths[:256])
    for name, function in [
        ("A frozen fit", lambda: clf.fit(paths, y)),
        ("predict_proba", lambda: clf.predict_proba(paths)),
    ]:
        rate = len(y) / measure_seconds(function)
        _print_result(
            bench,
            f"{name}, {len(y):,} JPEGs",
            f"{rate:,.0f} images/s: {rate / peer:.2f}× timm, {rate / decoding:.2f}× decoding",
            f"timm {peer:,.0f} images/s, decoding alone {decoding:,.0f}",
            "2× timm, or 0.9× decoding",
            rate >= min(2 * peer, 0.9 * decoding),
        )


def measure_full_tuning(bench):
    """Ours is a whole fit. The peer's epochs are all alike, so one gives its rate."""
    clf, work = _create_pretrained(bench, "full", max_epochs=1), _create_workload(bench.small)
    paths, y = work.paths, work.y
    peer = measure_timm_rate(work.name, work.side, paths, y, training=True)
    clf.fit(paths[:256], y[:256])
    elapsed = measure_seconds(lambda: clf.set_params(max_epochs=3).fit(paths, y))
    rate, loop_fraction = 3 * len(y) / elapsed, sum(clf.history_[:, "dur"]) / elapsed
    _print_result(
        bench,
        f"Three epochs of full tuning, {len(y):,} JPEGs",
        f"{rate:,.0f} images/s: {rate / peer:.2f}× timm; batches of {clf.recipe_.batch_size}, "
        f"{loop_fraction:.0%} of the time in epochs",
        f"timm {peer:,.0f} images/s; batches of {BATCH_SIZE}",
        "3× timm",
        rate >= 3 * peer,
    )


def measure_steel_defects(bench):
    clf = _create_default(bench)
    data, groups = bench.load_real_set("steel_defects")
    clf.fit(*data[:2], groups=groups)
    result = evaluate_estimator(clf, *data, groups=groups)
    ours = f"{_format_result(result)}; {_describe_plan(clf)}"
    _print_result(bench, "The default on steel_defects", ours, "", "5 s", result.seconds <= 5)


def measure_fastnet(bench):
    clf, data = _create_fastnet(bench), bench.load_real_set("cifar10")[0]
    _create_fastnet(bench, max_epochs=1).fit(*data[:2])
    result = evaluate_estimator(clf, *data)
    is_met = result.seconds <= 4 and result.balanced_accuracy >= 0.86
    _print_result(bench, "fastnet on CIFAR-10-LT", _format_result(result), "", "86% in 4 s", is_met)


def measure_airbench(bench, epochs=9.9):
    """The shortest of our fits that reaches its accuracy. It predicts from 6 views, we from 2."""
    clf, data = _create_fastnet(bench, max_epochs=1), bench.load_real_set("cifar10")[0]
    if not (torch.cuda.is_available() and importlib.util.find_spec("airbench")):
        raise NotMeasured("the peer needs a CUDA device and `pip install airbench`")
    run_airbench(data, 1)
    accuracy, elapsed = run_airbench(data, epochs)
    clf.fit(*data[:2])
    for max_epochs in (3, 4, 5, 6, 8, 10, 12, 20):
        result = evaluate_estimator(clf.set_params(max_epochs=max_epochs), *data)
        if result.balanced_accuracy >= accuracy:
            break
    _print_result(
        bench,
        f"Reaching airbench at {epochs} epochs",
        f"{_format_result(result)}, {max_epochs} epochs: {result.seconds / elapsed:.2f}× its time",
        f"{accuracy:.1%} in {elapsed:.2f} s",
        "Under 0.5×",
        result.balanced_accuracy >= accuracy and result.seconds < elapsed / 2,
    )


def _measure_large(bench, class_count, target):
    clf = _create_fastnet(bench, FastNetLarge)
    result = evaluate_estimator(clf, *bench.load_real_set(f"cifar{class_count}")[0])
    is_met = result.seconds <= 30 and result.balanced_accuracy >= target
    work = f"fastnet_large on CIFAR-{class_count}-LT"
    _print_result(bench, work, _format_result(result), "", f"{target:.1%} in 30 s", is_met)


def measure_large_cifar10(bench):
    _measure_large(bench, 10, 0.905)


def measure_large_cifar100(bench):
    _measure_large(bench, 100, 0.6)


def measure_time_limit(bench):
    clf, results = _create_default(bench, time_limit=60), []
    for name in HARD_SETS:
        try:
            data, groups = bench.load_real_set(name)
        except NotMeasured as reason:
            print_row(f"time_limit=60 on {name}", f"not measured: {reason}")
            continue
        results.append(result := evaluate_estimator(clf, *data, groups=groups))
        ours = f"{_format_result(result)}; {_describe_plan(clf)}"
        _print_result(bench, f"time_limit=60 on {name}", ours, "", "66 s", result.seconds <= 66)
    if len(results) < len(HARD_SETS):
        raise NotMeasured(f"the mean needs all {len(HARD_SETS)} sets")
    mean = np.mean([result.balanced_accuracy for result in results])
    _print_result(bench, "time_limit=60, mean", f"{mean:.1%}", "", "80%", mean >= 0.8)


def measure_long_airbench(bench):
    """At the length that gives it as many steps as on the whole of CIFAR-10."""
    measure_airbench(bench, epochs=40)


def measure_replay_against_eager(bench):
    """One seed both ways, with deterministic kernels; then the memory that stays reserved."""
    clf = _create_fastnet(bench, max_epochs=3)
    (X, y, X_test, _), _ = bench.load_real_set("cifar10")
    results = []
    for switch in ("0", "1"):
        with (
            mock.patch.dict(os.environ, SKLT_CUDA_GRAPHS=switch),
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
        ):
            results.append((measure_seconds(lambda: clf.fit(X, y), 2), clf.predict_proba(X_test)))
    (eager, expected), (replayed, actual) = results
    difference = f"probabilities differ by {np.abs(actual - expected).max():.1e}"
    print_row("Three epochs", f"replayed {replayed:.2f} s; {difference}", f"eager {eager:.2f} s")
    reserved = []
    for _ in range(20):
        clf.set_params(max_epochs=1).fit(X, y)
        reserved.append(torch.cuda.memory_reserved() / 1e6)
    print_row(
        "Reserved memory", f"{reserved[1]:.0f} MB after 2 fits, {reserved[-1]:.0f} MB after 20"
    )


class _AugmentedDataset(torch.utils.data.Dataset):
    def __init__(self, X, y):
        self.X, self.y = torch.from_numpy(X).permute(0, 3, 1, 2), y.astype(np.int64)
        self.transform = v2.Compose(
            [v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
        )

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.transform(self.X[index]), self.y[index]


def measure_throughput(bench):
    """Ours is a whole fit; stock skorch continues with a network that it has already built."""
    params = {"optimizer": "sgd", "batch_size": 128, "max_epochs": 10, "augment": "basic"}
    clf = _create_classifier(bench, "resnet18", **params)
    (X, y, _, _), _ = bench.load_real_set("cifar10")
    rate = 10 * len(y) / measure_seconds(lambda: clf.fit(X, y), 2)
    stock = create_stock_resnet18(clf.recipe_.device, iterator_train__shuffle=True)
    peer = len(y) / measure_seconds(lambda: stock.partial_fit(_AugmentedDataset(X, y), y), 2)
    print_row(
        "resnet18", f"{rate:,.0f} images/s: {rate / peer:.1f}×", f"skorch {peer:,.0f} images/s"
    )


PARTS = [
    measure_frozen,
    measure_full_tuning,
    measure_steel_defects,
    measure_fastnet,
    measure_airbench,
]
PARTS += [measure_large_cifar10, measure_large_cifar100, measure_time_limit]
ON_REQUEST = [measure_long_airbench, measure_replay_against_eager, measure_throughput]
