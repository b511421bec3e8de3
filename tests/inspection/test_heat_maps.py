import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from torch import nn

from sklt import LongTailImageTagger, plot
from sklt.backbones import FastNet, Pretrained
from sklt.inspection import heat_maps

from ..helpers.drawings import (
    compute_pointing_accuracy,
    make_marker_pairs,
    make_markers,
    write_class_directories,
)
from ..helpers.estimators import (
    SMALL_PRETRAINED,
    make_linear_classifier,
    make_tiny_classifier,
    save_random_weights,
)


def make_small_cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(True), nn.AdaptiveMaxPool2d(1))


@pytest.fixture(scope="module")
def clf():
    return make_linear_classifier(backbone=make_small_cnn()).fit(*make_markers([40, 30, 20])[:2])


@pytest.mark.parametrize(
    "backbone",
    [lambda: FastNet(0.25, experts=2), make_small_cnn],
    ids=["experts and mirrored views", "own CNN"],
)
def test_peak_is_on_marker_of_requested_label(backbone, device):
    clf = make_linear_classifier(backbone=backbone(), device=device).fit(
        *make_markers([80, 60, 40])[:2]
    )
    X, masks = make_marker_pairs(20, seed=1)
    for label in masks:
        maps = heat_maps(clf, X, label)
        assert maps.shape == X.shape[:3]
        assert maps.min() >= 0 and (maps.max((1, 2)) == 1).all()
        assert compute_pointing_accuracy(masks[label], maps) >= 0.9


@pytest.mark.parametrize("backbone", [Pretrained(SMALL_PRETRAINED), Pretrained()], ids=str)
def test_peak_is_on_marker_with_frozen_backbone(backbone):
    clf = make_linear_classifier(backbone=backbone, image_size=(56, 70), precision="float32")
    clf.fit(*make_markers([16, 12, 8], (56, 70), 16)[:2])
    X, _, masks = make_markers([0, 5, 5], (56, 70), 16, seed=1)
    assert compute_pointing_accuracy(masks, heat_maps(clf, X)) >= 0.9


@pytest.mark.parametrize("size", [(48, 112), (112, 48)], ids=["wide", "tall"])
def test_peak_is_on_marker_with_multilayer_pooling_and_oblong_images(tmp_path, size):
    name = "test_resnet"
    backbone = Pretrained(
        name, weights=save_random_weights(tmp_path, name)[1], pooling="multilayer"
    )
    clf = make_linear_classifier(backbone=backbone, image_size=size, precision="float32")
    clf.fit(*make_markers([20, 20], size, 16)[:2])
    X, y, masks = make_markers([0, 6], size, 16, seed=1)
    assert compute_pointing_accuracy(masks, heat_maps(clf, X, y)) >= 0.8


def test_each_tag_has_its_own_map():
    (X, y, _), (both, masks) = make_markers([40, 30, 20]), make_marker_pairs(10, seed=1)
    tags = [[[], ["red"], ["chequered"]][code] for code in y]
    tagger = LongTailImageTagger(make_small_cnn(), max_epochs=12, random_state=0).fit(X, tags)
    for kind, tag in [(1, "red"), (2, "chequered")]:
        assert compute_pointing_accuracy(masks[kind], heat_maps(tagger, both, tag)) >= 0.9


def test_maps_of_padded_files_span_each_image(tmp_path):
    X, y, _ = make_markers([40, 30, 20])
    clf = make_linear_classifier(backbone=make_small_cnn(), image_size=32, resize="pad")
    clf.fit(write_class_directories(tmp_path, X, y), y)
    sets = [make_markers([0, 3, 3], size, seed=1) for size in [(12, 32), (32, 12), (32, 32)]]
    images, masks = ([item for parts in sets for item in parts[index]] for index in (0, 2))
    maps = heat_maps(clf, write_class_directories(tmp_path / "new", images, [0] * 18))
    stretched = [np.array(Image.fromarray(mask).resize(maps.shape[:0:-1])) for mask in masks]
    assert compute_pointing_accuracy(stretched, maps) >= 0.9


def test_map_is_independent_of_batch_and_grad_mode(clf):
    X = make_markers([2, 2, 2], seed=1)[0]
    before, maps = clf.predict_proba(X), heat_maps(clf, X)
    with torch.inference_mode():
        np.testing.assert_allclose(heat_maps(clf, X[3:], clf.predict(X[3:])), maps[3:], atol=1e-4)
    np.testing.assert_array_equal(clf.predict_proba(X), before)
    assert not heat_maps(clf, np.zeros_like(X)).any()


class Detached(nn.Flatten):
    def forward(self, images):
        return super().forward(images.detach())


def test_invalid_input_raises(clf):
    X, y, _ = make_markers([3, 3])
    rows = X.reshape(6, -1) / 255
    for estimator, images, labels, error, message in [
        (make_tiny_classifier(), X, None, NotFittedError, "not fitted"),
        (LogisticRegression().fit(rows, y), rows, None, TypeError, "got a LogisticRegression"),
        (make_linear_classifier().fit(rows, y), rows, None, ValueError, "image_shape"),
        (
            make_linear_classifier(backbone=Detached()).fit(X, y),
            X,
            None,
            ValueError,
            "requires gradients",
        ),
        (clf, X, "lynx", ValueError, "labels has classes that are not in the training data"),
        (clf, X, [0, 1], ValueError, "labels"),
    ]:
        with pytest.raises(error, match=message):
            heat_maps(estimator, images, labels)


def test_plot_overlays_each_map_on_its_image(clf, tmp_path):
    X, y, _ = make_markers([1, 2, 2], seed=1)
    paths = write_class_directories(tmp_path, X, y, "$x$.png")
    cells = plot.heat_maps(clf, paths, y, n_images=3).child_axes
    for cell, heat, label in zip(cells, heat_maps(clf, X[:3], y[:3]), y[:3], strict=True):
        np.testing.assert_allclose(cell.images[1].get_array(), heat, atol=1e-4)
        assert f"\\$x\\$.png\n{label} (" in cell.get_title()
    plt.close("all")
