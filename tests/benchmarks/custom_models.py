"""Models that users bring, beside the same model by its timm name, and reused encoders."""

import time

import numpy as np
import timm
from sklearn.metrics import balanced_accuracy_score

from sklt import LongTailImageClassifier
from sklt.backbones import Pretrained

from .common import NotMeasured, print_row

COLUMNS = ("Data", "Backbone", "Training images", "Balanced accuracy", "CPU time of the fit")
MODEL = "resnet18.a1_in1k"


def measure_fit(name, label, backbone, data, groups=None, **params):
    X, y, X_test, y_test = data
    start = time.process_time()
    clf = LongTailImageClassifier(backbone, random_state=0, **params).fit(X, y, groups=groups)
    elapsed = time.process_time() - start
    accuracy = balanced_accuracy_score(y_test, clf.predict(X_test))
    print_row(name, label, len(y), f"{accuracy:.1%}", f"{elapsed:.1f} s")
    return clf


def measure_sources(bench):
    module = timm.create_model(MODEL, pretrained=True, num_classes=0).requires_grad_(False)
    backbones = {
        "timm name": Pretrained(MODEL),
        "hf-hub": Pretrained(f"hf-hub:timm/{MODEL}"),
        "frozen module": module,
    }
    data, _ = bench.load_real_set("clothing_lt")
    for label, backbone in backbones.items():
        measure_fit("clothing_lt", label, backbone, data)


def measure_transformers_model(bench):
    try:
        from transformers import AutoModel
    except ImportError as error:
        raise NotMeasured("transformers is not installed") from error
    backbone = Pretrained(AutoModel.from_pretrained("facebook/dinov2-small"))
    measure_fit("clothing_lt", "transformers", backbone, bench.load_real_set("clothing_lt")[0])


def measure_new_class(bench):
    """Fine-tune without the median class, then add it. Both are scored on the old classes."""
    name = "sound_spectrograms"
    (X, y, X_test, y_test), groups = bench.load_real_set(name)
    classes, counts = np.unique(y, return_counts=True)
    added = classes[np.argsort(counts)[len(counts) // 2]]
    old, old_test = y != added, (X_test[y_test != added], y_test[y_test != added])
    backbone, data = Pretrained(MODEL, "full"), (X[old], y[old], *old_test)
    tuned = measure_fit(name, "fine-tuned", backbone, data, groups[old], image_size=(64, 112))
    tuned.save(file := bench.get_output_path("tuned.sklt"))
    measure_fit(name, "reused, one more class", Pretrained(weights=file), (X, y, *old_test), groups)


PARTS = [measure_sources, measure_transformers_model, measure_new_class]
