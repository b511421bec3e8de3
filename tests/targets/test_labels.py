"""Labels that differ by accident."""

import numpy as np
import pandas as pd
import pytest

from sklt import BalancedEnsembleClassifier
from sklt.metrics import long_tail_report, worst_class_accuracy

from ..helpers.estimators import make_linear_classifier

NAMES = np.array(["cat", "red fox", "lynx"], dtype=object)


@pytest.fixture(params=["classifier", "ensemble"])
def model(request):
    clf = make_linear_classifier(max_epochs=2)
    return clf if request.param == "classifier" else BalancedEnsembleClassifier(clf, 2)


def replace_first_label(label, y):
    return [label, *NAMES[y[1:]]]


@pytest.mark.parametrize("variant", ["cat ", "\tcat", "cat\xa0", "red  fox"])
def test_whitespace_variants_raise_error_with_both_labels(model, train, variant):
    X, y = train
    for call in (
        lambda: model.fit(X, replace_first_label(variant, y)),
        lambda: model.fit(X, NAMES[y]).score(X, replace_first_label(variant, y)),
        lambda: long_tail_report(replace_first_label(variant, y), NAMES[y], NAMES[y]),
    ):
        with pytest.raises(ValueError, match="only by spaces") as error:
            call()
        assert repr(variant) in str(error.value) and repr(" ".join(variant.split())) in str(
            error.value
        )


def test_case_variants_warn(model, train):
    X, y = train
    with pytest.warns(UserWarning, match="'Cat', 'cat'"):
        model.fit(X, replace_first_label("Cat", y))
    assert len(model.classes_) == 4
    with pytest.warns(UserWarning, match="'lynx', 'LYNX'"):
        model.score(X, replace_first_label("LYNX", y))


def test_single_negative_label_warns(model, train):
    with pytest.warns(UserWarning, match="label -1"):
        model.fit(train[0], train[1] - 1)
    assert model.classes_.tolist() == [-1, 0, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [[-1, 1, 1], [-2, -1, 0], ["a ", "b ", "c "]])
def test_consistent_labels_do_not_warn(train, names):
    X, y = train[0], np.array(names)[train[1]]
    assert make_linear_classifier().fit(X, y).score(X, y) > 0.9


def test_labels_that_match_no_class_raise(model, train):
    X, y = train
    model.fit(X, y)
    for wrong in (y + 10, y.astype(str)):
        with pytest.raises(ValueError, match=r"No label in y .*classes \(0, 1, 2\)"):
            model.score(X, wrong)
    with pytest.raises(ValueError, match="No label in y_pred"):
        long_tail_report(y, y + 10, y)
    assert model.score(X, np.where(y == 2, 7, y)) <= 2 / 3
    assert worst_class_accuracy([0, 0], [1, 1]) == 0


def test_object_column_of_integers_is_numeric(model, train):
    X, y = train[0], pd.Series(train[1], dtype=object)
    assert model.fit(X, y).predict(X).dtype.kind == "i"
    assert model.score(X, y) == model.score(X, train[1])
    assert long_tail_report(y, y, y).summary["balanced_accuracy"] == 1
    y[0] = "cat"
    with pytest.raises(ValueError, match="mixes strings.*'cat'"):
        model.fit(X, y)
