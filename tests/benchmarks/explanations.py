"""Out-of-distribution scores, attribution maps and the precision of exports."""

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from sklearn.metrics import roc_auc_score

from sklt import LongTailImageClassifier
from sklt.backbones import BACKBONES, Pretrained
from sklt.datasets import load_image_folder
from sklt.inspection import heat_maps

from ..helpers.drawings import compute_pointing_accuracy, draw_marker, make_labels
from .common import measure_seconds, print_row


def measure_unknown_classes(bench):
    """Hold out each fifth of the classes in turn. The threshold rejects 10% of known images."""
    for name in ("flowers_lt", "clothing_lt"):
        train, test = (load_image_folder(bench.data / name / part) for part in ("train", "test"))
        classes, counts = np.unique(train.y, return_counts=True)
        ranked, results = classes[np.argsort(-counts, kind="stable")], []
        clf = LongTailImageClassifier(
            "pretrained",
            memory=bench.get_output_path("decisions_cache"),
            random_state=bench.seeds[0],
        )
        for fold in range(5):
            kept = np.delete(ranked, np.s_[fold::5])
            rows, known = np.isin(train.y, kept), np.isin(test.y, kept)
            scores = clf.fit(train.X[rows], train.y[rows]).score_samples(test.X)
            peers = (clf.decision_function(test.X).max(1), clf.predict_proba(test.X).max(1))
            is_rejected = scores < np.quantile(scores[known], 0.1)
            head, _, tail = (
                is_rejected[np.isin(test.y, part)].mean() for part in np.array_split(kept, 3)
            )
            results.append([roc_auc_score(known, s) for s in (scores, *peers)] + [head, tail])
        (ours, logit, proba, head, tail), folds = np.mean(results, 0), np.array(results)[:, 0]
        aurocs = f"AUROC {ours:.3f} ({folds.min():.3f} to {folds.max():.3f})"
        peers = f"largest logit {logit:.3f}", f"largest probability {proba:.3f}"
        print_row(name, aurocs, *peers, f"head {head:.1%}", f"tail {tail:.1%}")


def _draw_markers(photos, counts, side, rng):
    y, backgrounds = make_labels(counts), rng.choice(photos, sum(counts))
    X = np.array([Image.fromarray(photo).resize((side, side)) for photo in backgrounds])
    return X, y, [draw_marker(image, kind, rng, side // 5) for image, kind in zip(X, y)]


def measure_markers(bench):
    """CIFAR photos with one of three markers, a fifth of their side, or with none."""
    photos = bench.load_cifar(10)[2]
    for name, backbone, side, counts in [
        ("fastnet", "fastnet", 32, [180, 120, 90, 60]),
        ("lenet5", "lenet5", 32, [360, 240, 180, 120]),
        ("ResNet-18, tuned", Pretrained("resnet18.a1_in1k", "full"), 96, [60, 40, 30, 20]),
        ("DINOv2, frozen", "pretrained", 112, [100, 80, 60, 40]),
    ]:
        rng = np.random.default_rng(bench.seeds[0] + 100)
        clf = LongTailImageClassifier(backbone, image_size=side, random_state=bench.seeds[0])
        clf.fit(*_draw_markers(photos, counts, side, rng)[:2])
        X, y, masks = _draw_markers(photos, [0, 20, 20, 20], side, rng)
        maps = []
        elapsed = measure_seconds(lambda: maps.extend(heat_maps(clf, X, y)))  # noqa: B023
        cost = elapsed / measure_seconds(lambda: clf.predict(X))  # noqa: B023
        hits = f"peak on the marker {compute_pointing_accuracy(masks, maps):.0%}"
        print_row(name, f"recall {clf.score(X, y):.0%}", hits, f"{cost:.0f} predictions")


def measure_export(bench):
    """The largest difference from `predict_proba` on 20 photos, each decoded at its full size."""
    X, y, X_test, _ = bench.load_clothing()
    paths, file = X_test[::10], bench.get_output_path("model.onnx")
    photos = [np.asarray(ImageOps.exif_transpose(Image.open(p)).convert("RGB")) for p in paths]
    for name in BACKBONES:
        differences = []
        for resize in ("stretch", "pad"):
            params = {} if name == "pretrained" else {"image_size": 32, "max_epochs": 8}
            clf = LongTailImageClassifier(name, resize=resize, precision="float32", **params)
            clf.set_params(random_state=bench.seeds[0]).fit(X[::8], y[::8]).export(file)
            session = onnxruntime.InferenceSession(file)
            exported = [session.run(None, {"pixels": photo[None]})[0][0] for photo in photos]
            differences.append(f"{resize} {np.abs(exported - clf.predict_proba(paths)).max():.4f}")
        print_row(name, *differences)


PARTS = [measure_unknown_classes, measure_markers, measure_export]
