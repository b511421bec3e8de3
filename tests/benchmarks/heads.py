"""The linear probe: rare classes against the rest, and calibration."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from sklt import LongTailImageClassifier
from sklt.datasets import load_image_folder
from sklt.losses import LOSSES
from sklt.metrics import long_tail_report
from sklt.preprocessing import ImageEmbedder
from sklt.rebalance import REBALANCERS

from .common import print_row


def _create_linear_probe(bench, **params):
    cache = bench.get_output_path("heads_cache")
    return LongTailImageClassifier(
        "pretrained", memory=cache, random_state=bench.seeds[0], **params
    )


def _compare_heads(bench, name, description, select_class_sets):
    """Print mean scores over the class sets from `select_class_sets`; the rest are "other"."""
    train, test = (load_image_folder(bench.data / name / split) for split in ("train", "test"))
    embedder = ImageEmbedder(memory=bench.get_output_path("heads_cache")).fit(train.X)
    features, test_features = embedder.transform(train.X), embedder.transform(test.X)
    classes, counts = np.unique(train.y, return_counts=True)
    scores = []
    for kept in select_class_sets(classes[np.argsort(-counts, kind="stable")]):
        y, y_test = (np.where(np.isin(split.y, kept), split.y, "other") for split in (train, test))
        peer = LogisticRegression(class_weight="balanced", max_iter=1000).fit(features, y)
        sklt_score = _create_linear_probe(bench).fit(train.X, y).score(test.X, y_test)
        scores.append((sklt_score, balanced_accuracy_score(y_test, peer.predict(test_features))))
    sklt_score, peer_score = np.mean(scores, 0)
    print_row(name, description, f"sklt {sklt_score:.1%}", f"logistic regression {peer_score:.1%}")


def measure_against_the_rest(bench):
    _compare_heads(bench, "clothing_lt", "each class against the rest", lambda classes: classes)
    _compare_heads(
        bench, "flowers_lt", "every eighth class, likewise", lambda classes: classes[3::8]
    )
    for name in ("clothing_lt", "flowers_lt"):
        _compare_heads(
            bench, name, "the three rarest, and the rest", lambda classes: [classes[-3:]]
        )
    _compare_heads(bench, "tiles", "any defect against none", lambda classes: ["free"])


def measure_calibration(bench):
    X, y, X_test, y_test = bench.load_clothing()
    for parameter, names in [("loss", LOSSES), ("rebalance", REBALANCERS)]:
        for name in names:
            clf = _create_linear_probe(bench, **{parameter: name}).fit(X, y)
            proba = clf.predict_proba(X_test)
            predicted = clf.classes_[proba.argmax(1)]
            summary = long_tail_report(y_test, predicted, y, y_proba=proba).summary
            print_row(
                name, f"{summary['balanced_accuracy']:.1%}", f"{summary['calibration_error']:.3f}"
            )


PARTS = [measure_against_the_rest, measure_calibration]
