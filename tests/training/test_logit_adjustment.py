import numpy as np
import pytest

from ..helpers.drawings import make_labels, make_patterns
from ..helpers.estimators import make_tiny_classifier

COUNTS = [180, 18, 4]


def make_noise(counts, seed):
    y = make_labels(counts)
    return np.random.default_rng(seed).integers(0, 256, (len(y), 8, 8), np.uint8), y


@pytest.mark.filterwarnings("ignore:The same image has two labels")
@pytest.mark.parametrize("loss", ["balanced_softmax", "cross_entropy"])
def test_predict_proba_equals_prior_on_constant_images(loss):
    image, y = make_noise([1], 0)[0], make_labels(COUNTS)
    # One fit's noise can look like a bias, so take the mean of three.
    errors = []
    for seed in range(3):
        clf = make_tiny_classifier(loss=loss, max_epochs=110, batch_size=256, random_state=seed)
        clf.fit(image.repeat(len(y), 0), y)
        errors.append(clf.predict_proba(image)[0] - clf.prior_)
    np.testing.assert_allclose(np.mean(errors, 0), 0, atol=0.06)


def test_logit_adjustment_removes_memorisation_bias():
    def compute_bias(odds):
        return np.abs((odds / odds.sum(1, keepdims=True)).mean(0) - clf.prior_).max()

    clf = make_tiny_classifier(max_epochs=40, augment=None).fit(*make_noise(COUNTS, 0))
    assert clf.recipe_.tilt > 0.3
    adjusted = clf.predict_proba(make_noise([500], 1)[0])
    assert (
        compute_bias(adjusted)
        < 0.2
        < compute_bias(adjusted * np.power(COUNTS, clf.recipe_.tilt)) / 2
    )


def test_tau_is_small_without_memorisation():
    clf = make_tiny_classifier(max_epochs=20).fit(*make_patterns(COUNTS, noise=10))
    assert clf.recipe_.tilt < 0.1


def test_tau_is_zero_for_balanced_classes():
    assert make_tiny_classifier(max_epochs=1).fit(*make_noise([20, 20], 0)).recipe_.tilt == 0
