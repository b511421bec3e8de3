"""Data, clocks and the unit B."""

import csv
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
from skorch import NeuralNetClassifier
from torchvision.models import resnet18

from sklt.datasets import load_image_folder, make_long_tail
from sklt.metrics import long_tail_report

CIFAR_ROWS = 12_406
HARD_SETS = ("steel_defects", "skin_lesions", "sound_spectrograms", "tiles", "plankton_lt")


class NotMeasured(Exception):
    """A part lacks its data, device or peer."""


@dataclass
class Bench:
    data: Path
    seeds: list
    out: Path
    small: bool = False

    def load_real_set(self, name):
        """Return `(X, y, X_test, y_test)`, and the training rows' groups or None.

        `name` is "cifar10", "cifar100", "plankton_lt" or a directory. With `small`, each split
        has at most 8 rows of each class.
        """
        try:
            if name.startswith("cifar"):
                X, y, X_test, y_test = self.load_cifar(int(name.removeprefix("cifar")))
            elif name == "plankton_lt":
                X, y, X_test, y_test = self.load_plankton()
            else:
                (X, y), (X_test, y_test) = (
                    load_image_folder(self.data / name / split, return_X_y=True)
                    for split in ("train", "test")
                )
        except FileNotFoundError as error:
            raise NotMeasured(f"{name} is not in {self.data}") from error
        if self.small:
            (X, y), (X_test, y_test) = _subsample_classes(X, y), _subsample_classes(X_test, y_test)
        groups, groups_path = None, self.data / name / "groups.csv"
        if groups_path.exists():
            # A header line, which only some files have, becomes an unused entry.
            group_by_file = dict(csv.reader(groups_path.read_text().splitlines()))
            groups = np.array([group_by_file["/".join(Path(path).parts[-3:])] for path in X])
        return (X, y, X_test, y_test), groups

    def load_cifar(self, n_classes):
        train = np.load(self.data / f"cifar{n_classes}_lt_train.npz")
        test = np.load(self.data / f"cifar{n_classes}_test.npz")
        return train["X"], train["y"], test["X"], test["y"]

    def load_mnist(self, **split):
        arrays = np.load(self.data / "mnist.npz")
        X, y = make_long_tail(arrays["X_train"], arrays["y_train"], **split)
        return X, y, arrays["X_test"], arrays["y_test"]

    def load_plankton(self):
        arrays = np.load(self.data / "plankton_lt.npz")
        return [arrays[key] for key in ("X_train", "y_train", "X_test", "y_test")]

    def load_clothing(self):
        directory = self.data / "clothing_lt"
        train, test = (load_image_folder(directory / split) for split in ("train", "test"))
        return train.X, train.y, test.X, test.y

    def get_output_path(self, name):
        self.out.mkdir(parents=True, exist_ok=True)
        return self.out / name

    @cached_property
    def B(self):
        """Seconds for one epoch of stock skorch's ResNet-18 on CIFAR-10-LT, on the CPU."""
        X, y, _, _ = self.load_cifar(10)
        net, rows = create_stock_resnet18("cpu"), np.random.default_rng(0).permutation(len(y))
        images, y = convert_to_floats(X[rows[: 14 * 128]]), y[rows].astype(np.int64)
        net.fit(images[:256], y[:256])
        epoch_seconds = (
            measure_seconds(lambda: net.partial_fit(images[256:], y[256 : 14 * 128]))
            * CIFAR_ROWS
            / (12 * 128)
        )
        print_row("B", f"{epoch_seconds:.0f} s")
        return epoch_seconds

    def format_cost(self, elapsed):
        return f"{elapsed:.1f} s = {elapsed / self.B:.2f} B"


def _subsample_classes(X, y):
    rows = np.concatenate([np.flatnonzero(y == label)[:8] for label in np.unique(y)])
    return np.asarray(X)[rows], y[rows]


def create_stock_resnet18(device, **params):
    network = resnet18(num_classes=10)
    network.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = torch.nn.Identity()
    return create_stock_skorch(network, device, lr=0.01, batch_size=128, **params)


def create_stock_skorch(network, device, max_epochs=1, **params):
    return NeuralNetClassifier(
        network,
        criterion=torch.nn.CrossEntropyLoss,
        max_epochs=max_epochs,
        train_split=None,
        device=device,
        verbose=0,
        **params,
    )


def convert_to_floats(X):
    return np.ascontiguousarray(X.transpose(0, 3, 1, 2), dtype=np.float32) / 255


def measure_seconds(function, repeats=1):
    """Return the shortest wall-clock time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_cpu_seconds(function, *args, **kwargs):
    """Return processor time, summed over threads, which other load on the host hardly changes."""
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


@contextmanager
def track_peak_memory():
    """Measure, as `.megabytes`, how far the resident memory rises in the block."""
    process, done = psutil.Process(), threading.Event()
    start, result = process.memory_info().rss, SimpleNamespace(megabytes=0.0)

    def poll_memory():
        while not done.wait(0.02):
            result.megabytes = max(result.megabytes, (process.memory_info().rss - start) / 1e6)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield result
    finally:
        done.set()
        thread.join()


def evaluate_estimator(estimator, X, y, X_test, y_test, **fit_params):
    """Fit, and return the test set's report with the fit's `seconds` and `megabytes`."""
    with track_peak_memory() as memory:
        elapsed = measure_seconds(lambda: estimator.fit(X, y, **fit_params))
    probabilities = estimator.predict_proba(X_test)
    predicted = estimator.classes_[probabilities.argmax(1)]
    report = long_tail_report(y_test, predicted, y, y_proba=probabilities)
    return SimpleNamespace(**report.summary, seconds=elapsed, megabytes=memory.megabytes)


def format_accuracies(result):
    return f"{result.balanced_accuracy:.1%}", f"tail {result.tail_accuracy:.1%}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
