"""The input pipeline on JPEGs of 500×375, beside the bare forward pass and bare decoding.

`SKLT_IMAGE_COUNT` sets the number of files, 5,000 by default.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch
from PIL import Image

from sklt import LongTailImageClassifier
from sklt.backbones import Pretrained
from sklt.preprocessing import ImageEmbedder

from .common import print_row

IMAGE_COUNT = int(os.environ.get("SKLT_IMAGE_COUNT", "5000"))
SIDE = 224


def write_jpegs(bench):
    """Return the paths and long-tailed labels of distinct images with a photo's file size."""
    directory = bench.get_output_path("jpegs")
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index}.jpg" for index in range(IMAGE_COUNT)]
    labels = np.random.default_rng(0).geometric(0.3, IMAGE_COUNT).clip(max=8)
    for index, (path, label) in enumerate(zip(paths, labels)):
        if not path.exists():
            rng = np.random.default_rng(index)
            cells = Image.fromarray(rng.integers(0, 200, (3 * label, 12, 3), dtype=np.uint8))
            texture = rng.integers(0, 24, (375, 500, 1), dtype=np.uint8)
            Image.fromarray(np.asarray(cells.resize((500, 375))).clip(max=230) + texture).save(path)
    return paths, labels


def measure_rates(function):
    """Return images per second of wall-clock time, and per second of CPU time."""
    clocks = (time.perf_counter, time.process_time)
    starts = [clock() for clock in clocks]
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return np.array([IMAGE_COUNT / (clock() - start) for clock, start in zip(clocks, starts)])


def print_rates(name, rates, peer_rates):
    for clock, rate, peer_rate in zip(("wall clock", "CPU time"), rates, peer_rates):
        print_row(name, clock, f"{rate:.1f} images/s", f"{rate / peer_rate:.2f} of the peer")


def measure_frozen(bench):
    """A frozen fit and `predict_proba`, beside the same encoder on a tensor in memory."""
    X, y = write_jpegs(bench)
    options = {"image_size": SIDE, "precision": "float32", "device": "cpu", "verbose": False}
    classifier = LongTailImageClassifier(Pretrained(finetune="none"), random_state=0, **options)
    classifier.fit(X[:8], np.arange(8) % 2)
    encoder = ImageEmbedder(**options).fit(X[:8]).encoder_.eval()
    images = torch.rand(8, 3, SIDE, SIDE)

    @torch.no_grad()
    def run_forward_passes():
        for start in range(0, IMAGE_COUNT, len(images)):
            encoder(images[: IMAGE_COUNT - start])

    peer_rates = measure_rates(run_forward_passes)
    print_rates("bare forward pass", peer_rates, peer_rates)
    print_rates("frozen fit", measure_rates(lambda: classifier.fit(X, y)), peer_rates)
    print_rates("predict_proba", measure_rates(lambda: classifier.predict_proba(X)), peer_rates)


def decode_files(paths):
    for path in paths:
        with Image.open(path) as image:
            np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def measure_decoding(bench):
    """Prediction with a negligible network, beside Pillow alone in a process for each thread."""
    X, _ = write_jpegs(bench)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1, stride=SIDE), torch.nn.Flatten())
    classifier = LongTailImageClassifier(network, image_size=SIDE, max_epochs=1, verbose=False)
    classifier.fit(X[:8], np.arange(8) % 2)
    count = torch.get_num_threads()
    with ProcessPoolExecutor(count, get_context("spawn")) as pool:
        # The first round starts the processes, and fills the page cache.
        for _ in range(2):
            shards = [X[index::count] for index in range(count)]
            peer_rate = measure_rates(lambda s=shards: list(pool.map(decode_files, s)))[0]
    peer_rates = np.array([peer_rate, measure_rates(lambda: decode_files(X))[1]])
    print_rates(f"Pillow in {count} processes", peer_rates, peer_rates)
    print_rates("predict_proba", measure_rates(lambda: classifier.predict_proba(X)), peer_rates)


PARTS = [measure_frozen, measure_decoding]
