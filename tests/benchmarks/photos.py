"""Directories of photos, pretrained backbones, decoding and streaming."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import sklearn
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from sklt import LongTailImageClassifier
from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import make_patterns, write_class_directories
from .common import (
    evaluate_estimator,
    format_accuracies,
    measure_seconds,
    print_row,
    track_peak_memory,
)


def measure_pretrained_cifar(bench):
    for class_count in (10, 100):
        # From an empty cache, which the `search` benchmark's baselines can then use.
        shutil.rmtree(
            cache := bench.get_output_path(f"cifar{class_count}_cache"), ignore_errors=True
        )
        clf = LongTailImageClassifier("pretrained", memory=cache, random_state=bench.seeds[0])
        result = evaluate_estimator(clf, *bench.load_cifar(class_count))
        print_row(
            f"CIFAR-{class_count}-LT", *format_accuracies(result), bench.format_cost(result.seconds)
        )


def measure_large_jpegs(bench):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        # Enlarged photos, with noise so that they compress like a camera's.
        noise = rng.normal(0, 4, (4000, 3000, 1)).astype(np.int16)
        photos = (Image.open(path).resize((3000, 4000)) for path in bench.load_clothing()[0][::30])
        paths = write_class_directories(
            Path(directory),
            ((photo + noise).clip(0, 255).astype(np.uint8) for photo in photos),
            [0] * 16,
            ".jpg",
        )
        dataset = ImageFolder(
            directory, transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
        )
        dataset.samples *= 4
        peer_seconds = measure_seconds(lambda: list(DataLoader(dataset, 8, num_workers=2)), 2)
        sklt_seconds = measure_seconds(lambda: ImageFlattener(224).fit_transform(paths * 4), 2)
        n, size = len(dataset), np.mean([Path(path).stat().st_size for path in paths]) / 1e6
    print_row(
        f"12 MP, {size:.1f} MB",
        f"ImageFolder {n / peer_seconds:.0f} images/s",
        f"sklt {n / sklt_seconds:.0f}",
        f"{peer_seconds / sklt_seconds:.1f}×",
    )


def measure_streaming(bench):
    working_memory = 16
    X, y = make_patterns((300, 100), (64, 64, 3))
    with (
        tempfile.TemporaryDirectory() as directory,
        sklearn.config_context(working_memory=working_memory),
    ):
        paths = write_class_directories(Path(directory), X, y, ".bmp")
        clf = LongTailImageClassifier("lenet5", max_epochs=1, batch_size=32, random_state=0)
        clf.fit(paths, y)
        for repeat_count in (3, 35, 70):
            with track_peak_memory() as memory:
                elapsed = measure_seconds(
                    lambda n=repeat_count: clf.fit(paths * n, np.tile(y, n)).predict(paths * n)
                )
            n = repeat_count * len(y)
            size_ratio = repeat_count * X.nbytes / 2**20 / working_memory
            print_row(
                f"{n} files, {size_ratio:.1f}× working_memory",
                f"{elapsed / n * 1e3:.2f} ms a file",
                f"process +{memory.megabytes:.0f} MB",
            )


# Memory is measured first, before the other parts have grown the heap.
PARTS = [measure_streaming, measure_pretrained_cifar, measure_large_jpegs]
