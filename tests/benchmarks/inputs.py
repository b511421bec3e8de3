"""The processor time and memory of `list_images`, `predict_frame` and image columns."""

import os
import tempfile
from pathlib import Path

import numpy as np

from sklt import LongTailImageClassifier
from sklt.datasets import list_images

from .common import measure_cpu_seconds, print_row, track_peak_memory
from .jpegs import write_jpegs


def _measure_call(function, *args, **kwargs):
    with track_peak_memory() as memory:
        elapsed = measure_cpu_seconds(function, *args, **kwargs)
    return f"{elapsed:.2f} s, {memory.megabytes:.0f} MB"


def _fit_linear_model(paths, y):
    # With a linear model, the input path is nearly all of the cost.
    return LongTailImageClassifier("linear", image_size=16, max_epochs=1).fit(paths, y)


def measure_prediction_frame(bench):
    """Files of 32 px. For `on_error="report"`, one in 100 is replaced by a truncated one."""
    print_row("files", "list_images", "predict_proba", "predict_frame", "report")
    with tempfile.TemporaryDirectory() as directory:
        originals, y = write_jpegs(Path(directory), 1000, (32, 32))
        clf, truncated = _fit_linear_model(originals, y), Path(directory) / "truncated.jpg"
        truncated.write_bytes(Path(originals[0]).read_bytes()[:-100])
        clf.predict_frame(originals[:10])
        for file_count in (1000, 100_000):
            inbox = Path(tempfile.mkdtemp(dir=directory))
            for index in range(file_count):
                os.link(originals[index % 1000], inbox / f"{index}.jpg")
            paths = list_images(inbox)
            with_failures = np.where(np.arange(file_count) % 100, paths, str(truncated))
            print_row(
                f"{file_count:,}",
                _measure_call(list_images, inbox),
                _measure_call(clf.predict_proba, paths),
                _measure_call(clf.predict_frame, paths),
                _measure_call(clf.predict_frame, with_failures, on_error="report"),
            )


def measure_image_columns(bench):
    """`predict_proba` on JPEGs of 500×375, as files and as columns."""
    import datasets
    import pandas as pd
    import polars as pl

    print_row("images", "paths", "datasets", "pandas", "Polars")
    with tempfile.TemporaryDirectory() as directory:
        originals, y = write_jpegs(Path(directory), 100)
        clf = _fit_linear_model(originals, y)
        for image_count in (100, 2000):
            paths, parquet = originals * (image_count // 100), f"{directory}/{image_count}.parquet"
            cells = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
            dataset = datasets.Dataset.from_dict({"image": cells})
            dataset = dataset.cast_column("image", datasets.Image())
            dataset.to_parquet(parquet)
            tables = dataset, pd.read_parquet(parquet), pl.read_parquet(parquet)
            inputs = [paths, *(table["image"] for table in tables)]
            print_row(image_count, *(_measure_call(clf.predict_proba, X) for X in inputs))


PARTS = [measure_prediction_frame, measure_image_columns]
