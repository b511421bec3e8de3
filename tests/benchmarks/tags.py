"""The tagger on real photos, beside one-vs-rest logistic regression, and at scale."""

import tempfile
import time

import numpy as np
import pandas as pd
import psutil
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from sklt import LongTailImageTagger, plot
from sklt.metrics import long_tail_report
from sklt.preprocessing import ImageEmbedder

from .common import measure_seconds, print_row, track_peak_memory


def _load_photos(bench, split):
    directory = bench.data / "tags_lt"
    table = pd.read_csv(directory / f"{split}.csv")
    paths = [directory / "images" / name for name in table["file"]]
    return paths, table["tags"].str.get_dummies(" ")


def measure_photos(bench):
    (X, y), (X_test, y_test) = _load_photos(bench, "train"), _load_photos(bench, "test")

    def print_scores(name, model, inputs, *extra_cells):
        outputs = {"y_pred": model.predict(inputs), "y_proba": model.predict_proba(inputs)}
        summary = long_tail_report(y_test, train_counts=y, **outputs).summary
        print_row(
            name,
            *(f"{100 * summary[k]:.1f}" for k in ("average_precision", "f1", "tail_f1")),
            *extra_cells,
        )
        return outputs

    with tempfile.TemporaryDirectory() as cache:
        tagger = LongTailImageTagger(memory=cache, random_state=bench.seeds[0])
        elapsed = measure_seconds(lambda: tagger.fit(X, y))
        outputs = print_scores(
            f"Default: {tagger.backbone_}", tagger, X_test, bench.format_cost(elapsed)
        )
        ax = plot.tag_scores(y_test, train_counts=y, **outputs)
        ax.figure.savefig(bench.get_output_path("tag_scores.png"))

        embedder = ImageEmbedder(tagger.backbone_, memory=cache).fit(X)
        peer = OneVsRestClassifier(LogisticRegression()).fit(embedder.transform(X), y)
        print_scores("One-vs-rest, on the same features", peer, embedder.transform(X_test))
        for params in [
            {"cv": None},
            {"loss": "asymmetric"},
            {"loss": "distribution_balanced", "sampler": "balanced"},
            {"sampler": "repeat_factor"},
        ]:
            print_scores(params, clone(tagger).set_params(**params).fit(X, y), X_test)


def measure_scale(bench):
    """A linear head on 384 features, for 1,000 tags whose frequencies follow Zipf's law."""
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(1, 1001)
    for row_count in (50_000, 100_000):
        indices = (
            np.repeat(np.arange(row_count), 3),
            rng.choice(1000, 3 * row_count, p=frequencies / frequencies.sum()),
        )
        y = sparse.csr_array((np.ones(3 * row_count), indices), (row_count, 1000)) > 0
        X = y @ rng.standard_normal((1000, 384), np.float32)
        X += rng.standard_normal(X.shape, np.float32)
        tagger = LongTailImageTagger("linear", max_epochs=1, random_state=0)
        initial_megabytes = psutil.Process().memory_info().rss / 1e6
        with track_peak_memory() as memory:
            start = time.process_time()
            tagger.fit(X, y)
            elapsed = time.process_time() - start
        print_row(
            f"{row_count:,} rows",
            f"{elapsed:.0f} CPU s",
            f"{initial_megabytes + memory.megabytes:.0f} MB in all",
        )


PARTS = [measure_photos, measure_scale]
