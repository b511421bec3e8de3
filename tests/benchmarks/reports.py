"""The HTML report, and the tagger with unknown labels. Times are CPU seconds."""

import tempfile
import time

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from sklt import LongTailImageTagger
from sklt._model import TagHead
from sklt._targets import Tags
from sklt._training.heads.ridge import initialize_ridge_head
from sklt.backbones import Pretrained
from sklt.metrics import long_tail_report

from .common import print_row


def hide_labels(y, rng):
    return np.where(rng.random(y.shape) < 0.4, np.nan, y)


def measure_page(bench):
    """Simulated predictions, with photo files as the images."""
    rng, paths = np.random.default_rng(0), sorted((bench.data / "tags_lt" / "images").iterdir())
    print_row("Classes", "Rows", "Report with thumbnails", "to_html", "Size")
    for class_count, row_count in [(2, 200), (7, 1000), (500, 20_000)]:
        y = np.arange(row_count) % class_count
        logits = rng.normal(size=(row_count, class_count))
        logits[np.arange(row_count), y] += 2
        options = {"y_proba": softmax(logits, 1), "images": list(rng.choice(paths, row_count))}
        start, path = time.process_time(), bench.get_output_path(f"report_{class_count}.html")
        report = long_tail_report(y, logits.argmax(1), y, **options)
        middle = time.process_time()
        report.to_html(path)
        times = [f"{seconds:.3f} s" for seconds in (middle - start, time.process_time() - middle)]
        print_row(class_count, row_count, *times, f"{path.stat().st_size / 1000:.0f} kB")


def measure_unknown_tags(bench):
    """A linear probe on real photos, with 40% of the training labels hidden at random."""
    directory = bench.data / "tags_lt"
    tables = [pd.read_csv(directory / f"{part}.csv") for part in ("train", "test")]
    X, X_test = ([directory / "images" / name for name in table["file"]] for table in tables)
    y, y_test = (table["tags"].str.get_dummies(" ").to_numpy() for table in tables)
    partial = hide_labels(y, np.random.default_rng(bench.seeds[0]))
    print_row("Labels", "Mean AP", "Mean F1", "Log loss", "Mean probability", "Fit")
    with tempfile.TemporaryDirectory() as cache:
        options = {"image_size": 96, "memory": cache, "random_state": bench.seeds[0]}
        tagger = LongTailImageTagger(Pretrained("resnet18"), **options)
        # Fills the cache, so that the times below exclude the features.
        tagger.fit(X, y)
        for name, labels in [("All", y), ("NaN", partial), ("Read as 0", np.nan_to_num(partial))]:
            start = time.process_time()
            tagger.fit(X, labels)
            elapsed, proba = time.process_time() - start, tagger.predict_proba(X_test)
            summary = long_tail_report(y_test, tagger.predict(X_test), y, y_proba=proba).summary
            log_loss = -np.log(np.where(y_test, proba, 1 - proba)).mean()
            figures = (summary["average_precision"], summary["f1"], log_loss, proba.mean())
            print_row(name, *(f"{figure:.3f}" for figure in figures), f"{elapsed:.1f} s")
    print_row("Tag frequency in training and test", f"{y.mean():.3f}", f"{y_test.mean():.3f}")


def measure_unknown_tags_at_scale(bench):
    """The closed-form head with its five folds, on 20,000 × 384 features and 80 tags."""
    rng = np.random.default_rng(0)
    y = rng.random((20_000, 80)) < 0.5 / np.arange(1, 81)
    features = torch.from_numpy(y @ rng.normal(size=(80, 384)) + rng.normal(size=(len(y), 384)))
    for name, labels in [("All labels", y), ("40% unknown", hide_labels(y, rng))]:
        tags, start = Tags.from_input(labels, None, None)[0], time.process_time()
        initialize_ridge_head(TagHead(384, 80), features.float(), tags)
        print_row(name, f"{time.process_time() - start:.1f} s")


PARTS = [measure_page, measure_unknown_tags, measure_unknown_tags_at_scale]
