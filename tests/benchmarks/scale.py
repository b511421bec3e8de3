"""Ten times the rows, classes and pixels; processes that are killed; two ranks."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import torch

import sklt
from sklt import LongTailImageClassifier
from sklt.backbones import FastNet
from sklt.datasets import load_digits_lt

from ..helpers.drawings import make_patterns
from ..helpers.estimators import run_ranks
from .common import (
    evaluate_estimator,
    format_accuracies,
    measure_seconds,
    print_row,
    track_peak_memory,
)


def _measure_fit(X, y):
    clf = LongTailImageClassifier(FastNet(0.25), max_epochs=1, random_state=0)
    clf.fit(X[::40], np.arange(len(X[::40])) % 2)
    with track_peak_memory() as memory:
        elapsed = measure_seconds(lambda: clf.fit(X, y))
    return f"{elapsed:.1f} s", f"+{memory.megabytes:.0f} MB"


def _measure_random_images(rows, n_classes, side):
    rng = np.random.default_rng(0)
    return _measure_fit(
        rng.integers(256, size=(rows, side, side, 3), dtype=np.uint8), np.arange(rows) % n_classes
    )


def measure_growth(bench):
    for size in [(12_000, 100, 32), (120_000, 100, 32), (12_000, 1000, 32), (12_000, 100, 101)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print_row(
                "{} rows, {} classes, {} px".format(*size),
                *pool.apply(_measure_random_images, size),
            )


def _create_digit_triples(images, digits, counts, rng):
    """Class 472 is a 4, a 7 and a 2 side by side."""
    small, y = (
        images[:, 2:26, 2:26].reshape(-1, 12, 2, 12, 2).mean((2, 4)).astype(np.uint8),
        np.repeat(np.arange(1000), counts),
    )
    pools = np.array([np.flatnonzero(digits == digit)[:890] for digit in range(10)])
    return np.concatenate(
        [small[pools[y // unit % 10, rng.integers(890, size=len(y))]] for unit in (100, 10, 1)],
        axis=2,
    ), y


def measure_thousand_classes(bench):
    arrays, rng = np.load(bench.data / "mnist.npz"), np.random.default_rng(0)
    counts = rng.permutation(np.geomspace(60, 1, 1000).round().astype(int))
    train = _create_digit_triples(arrays["X_train"], arrays["y_train"], counts, rng)
    test = _create_digit_triples(arrays["X_test"], arrays["y_test"], 5, rng)
    result = evaluate_estimator(
        LongTailImageClassifier(max_epochs=8, random_state=0), *train, *test
    )
    print_row(
        f"{counts.sum()} rows, tail of 1 to {np.sort(counts)[332]}",
        *format_accuracies(result),
        f"{result.seconds:.0f} s",
    )


def _fit_and_save(directory, started, phase):
    """Fit, then save repeatedly. `started` is set as `phase` begins."""
    torch.set_num_threads(1)
    if phase == "fit":
        started.set()
    clf = LongTailImageClassifier(FastNet(0.25), max_epochs=40, checkpoint=directory / "checkpoint")
    clf.set_params(device="cpu").fit(*make_patterns())
    started.set()
    for _ in range(1000 if phase == "save" else 1):
        clf.save(directory / "model.sklt")


def _count_saved_epochs(directory):
    """Return the epochs in the checkpoint, and fail if any file is unreadable."""
    from sklt._training.loop.checkpoints import read_state

    states = [read_state(path) for path in directory.glob("checkpoint/*.state")]
    return sum(state["history"].count('"epoch"') for state in states)


def measure_killed_fits(bench):
    context, rng, X = (
        multiprocessing.get_context("forkserver"),
        np.random.default_rng(0),
        make_patterns()[0],
    )
    context.set_forkserver_preload([__name__, "torch._dynamo"])

    def run_process(directory, timeout=None, phase="fit"):
        started = context.Event()
        process = context.Process(target=_fit_and_save, args=(directory, started, phase))
        process.start()
        started.wait()
        start = time.perf_counter()
        process.join(timeout)
        process.kill()
        process.join()
        return time.perf_counter() - start, process.exitcode

    with tempfile.TemporaryDirectory() as root:
        fit_seconds, _ = run_process(Path(root))
        expected = sklt.load(Path(root, "model.sklt")).predict_proba(X)
        kills, reached = {"fit": 0, "save": 0}, []
        while min(kills.values()) < 10:
            directory, epochs = Path(tempfile.mkdtemp(dir=root)), 0
            # Each run resumes the previous one; the last is not killed, and finishes the fit.
            runs = [("fit", timeout) for timeout in [*rng.uniform(0, fit_seconds / 2, 5), None]]
            for phase, timeout in runs + [("save", t) for t in rng.uniform(0, 0.1, 5)]:
                _, exit_code = run_process(directory, timeout, phase)
                assert exit_code in (0, -9) and _count_saved_epochs(directory) >= epochs
                epochs = _count_saved_epochs(directory)
                if exit_code == 0 or phase == "save":
                    saved = sklt.load(directory / "model.sklt")
                    np.testing.assert_array_equal(saved.predict_proba(X), expected)
                kills[phase] += exit_code != 0
                if phase == "fit" and exit_code != 0:
                    reached.append(epochs)
    print_row(
        f"kills: {kills}", f"after epochs {reached}", "every file readable, every model identical"
    )


def _score_digits():
    digits = load_digits_lt()
    return [
        LongTailImageClassifier(device="cpu", random_state=seed)
        .fit(digits.X, digits.y)
        .score(digits.X_test, digits.y_test)
        for seed in range(3)
    ]


def measure_two_ranks(bench):
    with tempfile.TemporaryDirectory() as directory:
        run_ranks(__name__, directory)
        distributed_scores = joblib.load(Path(directory, "0"))
    print_row(
        "long-tailed digits, mean of 3 seeds",
        f"one process {np.mean(_score_digits()):.1%}",
        f"two ranks {np.mean(distributed_scores):.1%}",
    )


PARTS = [measure_growth, measure_thousand_classes, measure_killed_fits, measure_two_ranks]

if __name__ == "__main__":
    import sys

    joblib.dump(_score_digits(), Path(sys.argv[1], os.environ["RANK"]))
