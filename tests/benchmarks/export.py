"""Size, speed and accuracy of int8 ONNX files, beside float32 ones."""

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from sklearn.metrics import recall_score

from sklt import LongTailImageClassifier
from sklt.backbones import Pretrained
from sklt.datasets import load_image_folder

from .common import measure_cpu_seconds, print_row

DATA_SETS = ("skin_lesions", "sound_spectrograms", "steel_defects", "clothing_lt")


def _open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _compare_precisions(bench, name, clf, X, batch):
    precisions, sessions = ("float32", "int8"), []
    paths = [bench.get_output_path(f"{name}_{precision}.onnx") for precision in precisions]
    export_seconds = []
    for path, precision in zip(paths, precisions):
        export_seconds.append(measure_cpu_seconds(clf.export, path, precision, X))
        sessions.append(_open_session(path))
    # Interleaved, so that a change in the machine's load affects both alike.
    timings = [
        [measure_cpu_seconds(session.run, None, {"pixels": batch}) for session in sessions]
        for _ in range(9)
    ]
    rates = len(batch) / np.median(timings, axis=0)
    sizes = [path.stat().st_size / 1e6 for path in paths]
    print_row(
        name,
        "{:.2f} → {:.2f} MB".format(*sizes),
        f"{sizes[1] / sizes[0]:.2f} of the size",
        "{:.1f} → {:.1f} images a second".format(*rates),
        f"{rates[1] / rates[0]:.2f}× as fast",
        "export in {:.0f} and {:.0f} s".format(*export_seconds),
    )


def measure_speed(bench):
    """CPU time on one thread. It does not depend on the weights, so the fits are minimal."""
    X, y, X_test, _ = bench.load_cifar(10)
    rows = np.concatenate([np.flatnonzero(y == label)[:8] for label in range(2)])
    batch = np.stack([Image.fromarray(image).resize((224, 224)) for image in X_test[:4]])
    for name, backbone in [("dinov2", Pretrained()), ("resnet18", Pretrained("resnet18.a1_in1k"))]:
        clf = LongTailImageClassifier(backbone, image_size=224, random_state=0)
        _compare_precisions(bench, name, clf.fit(X[rows], y[rows]), X_test[:16], batch)
    rows = np.random.default_rng(0).permutation(len(y))[:500]
    clf = LongTailImageClassifier("fastnet", max_epochs=1, random_state=0)
    _compare_precisions(bench, "fastnet", clf.fit(X[rows], y[rows]), X_test[:256], X_test[:32])


def _load_subsample(directory, max_per_class):
    data = load_image_folder(directory)
    X, y, rng = np.asarray(data.X), np.asarray(data.y), np.random.default_rng(0)
    rows = [rng.permutation(np.flatnonzero(y == label))[:max_per_class] for label in np.unique(y)]
    rows = rng.permutation(np.concatenate(rows))
    return X[rows].tolist(), y[rows], np.unique(y, return_counts=True)[1]


def _predict_files(session, files):
    channel_count = session.get_modelmeta().custom_metadata_map["channel_count"]
    for file in files:
        with Image.open(file) as image:
            upright = ImageOps.exif_transpose(image).convert("L" if channel_count == "1" else "RGB")
        yield session.run(None, {"pixels": np.atleast_3d(upright)[None]})[0].argmax()


def _compare_accuracy(bench, image_size, max_train, max_test, check_count):
    """The tail is the third of the classes with the fewest images in the whole training set."""
    changes = []
    for name in DATA_SETS:
        X, y, counts = _load_subsample(bench.data / name / "train", max_train)
        X_test, y_test, _ = _load_subsample(bench.data / name / "test", max_test)
        clf = LongTailImageClassifier(Pretrained(), image_size=image_size, random_state=0).fit(X, y)
        path = bench.get_output_path(f"{name}_int8.onnx")
        try:
            clf.export(path, precision="int8", X=X[:check_count])
        except ValueError as error:
            print_row(name, error)
            continue
        expected = clf.predict(X_test)
        actual = clf.classes_[list(_predict_files(_open_session(path), X_test))]
        recalls = 100 * np.array(
            [recall_score(y_test, p, average=None) for p in (expected, actual)]
        )
        tail = np.argsort(counts, kind="stable")[: len(counts) // 3]
        means = np.array([recalls.mean(1), recalls[:, tail].mean(1)])
        changes.append(means[:, 1] - means[:, 0])
        print_row(
            name,
            f"{len(y)} training and {len(y_test)} test images",
            "balanced accuracy {:.1f} → {:.1f}".format(*means[0]),
            "tail recall {:.1f} → {:.1f}".format(*means[1]),
            f"agreement {np.mean(expected == actual):.1%}",
        )
    print_row("mean change", *(f"{change:+.1f}" for change in np.mean(changes, axis=0)))


def measure_accuracy(bench):
    """Frozen DINOv2-S at 112 px, on at most 20 training and 30 test images of each class."""
    _compare_accuracy(bench, 112, max_train=20, max_test=30, check_count=128)


def measure_full_accuracy(bench):
    """Frozen DINOv2-S at its default size, on the whole data sets."""
    _compare_accuracy(bench, "auto", max_train=None, max_test=None, check_count=512)


PARTS = [measure_speed, measure_accuracy]
ON_REQUEST = [measure_full_accuracy]
