"""Image columns of Hugging Face data sets and Parquet files."""

import io

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image
from sklearn.model_selection import GridSearchCV, cross_val_predict

from sklt import BalancedEnsembleClassifier
from sklt.conformal import ConformalClassifier
from sklt.datasets import check_images
from sklt.inspection import audit, near_duplicates
from sklt.model_selection import compare_strategies

from ..helpers.drawings import make_patterns
from ..helpers.estimators import make_linear_classifier

IMAGES, Y = make_patterns((14, 12, 10))


def encode_png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def make_dataset(cells, labels):
    dataset = datasets.Dataset.from_dict({"image": cells, "label": labels})
    return dataset.cast_column("image", datasets.Image())


@pytest.fixture(scope="module")
def dataset():
    cells = [{"bytes": encode_png(image), "path": f"{i}.png"} for i, image in enumerate(IMAGES)]
    # A selection has an index mapping, as every shuffle and split has.
    return make_dataset(cells[::-1], Y[::-1]).select(np.arange(len(Y))[::-1])


@pytest.fixture(scope="module")
def columns(dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("parquet") / "data.parquet"
    dataset.to_parquet(path)
    polars_frame = pl.read_parquet(path)
    return {
        "datasets": dataset["image"],
        "datasets table": dataset.select_columns("image"),
        "arrow": dataset.with_format("arrow")["image"],
        "pandas": pd.read_parquet(path)["image"],
        "pandas table": pd.read_parquet(path, dtype_backend="pyarrow")[["image"]],
        "polars": polars_frame["image"],
        "polars table": polars_frame.select("image"),
        "polars bytes": polars_frame["image"].struct.field("bytes"),
    }


@pytest.fixture(scope="module")
def expected():
    return make_linear_classifier(max_epochs=2).fit(IMAGES, Y).predict_proba(IMAGES)


SERIES = ["datasets", "arrow", "pandas", "polars", "polars bytes"]


@pytest.mark.parametrize("name", [*SERIES, "datasets table", "pandas table", "polars table"])
def test_column_equals_its_pixels(columns, dataset, expected, name, monkeypatch):
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *_, **__: pytest.fail("decoded"))
    X = columns[name]
    clf = make_linear_classifier(max_epochs=2).fit(X, dataset["label"])
    np.testing.assert_allclose(clf.predict_proba(X), expected, atol=1e-6)
    assert check_images(X)[0].all() and near_duplicates(X, IMAGES).tolist() == list(range(len(Y)))
    files = clf.predict_frame(X)["file"]
    assert files.isna().all() if name == "polars bytes" else files.iloc[3] == "3.png"
    assert BalancedEnsembleClassifier(clf, 1).fit(X, Y).score(X, Y) > 0.8


@pytest.mark.parametrize("name", SERIES)
def test_column_in_scikit_learn_cross_validation(columns, name):
    search = GridSearchCV(
        make_linear_classifier(max_epochs=2), {}, cv=2, refit=False, error_score="raise"
    )
    assert search.fit(columns[name], Y).best_score_ > 0.8
    assert (
        np.mean(
            cross_val_predict(make_linear_classifier(max_epochs=2), columns[name], Y, cv=2) == Y
        )
        > 0.8
    )


@pytest.mark.parametrize("name", ["datasets", "polars"])
def test_column_in_tools(columns, dataset, name):
    X, y, clf = columns[name], dataset["label"], make_linear_classifier(max_epochs=2)
    assert ConformalClassifier(clf, 0.5, cv=2).fit(X, y).predict_set(X).shape == (len(Y), 3)
    assert compare_strategies(clf, X, y, [{}], cv=2)["balanced_accuracy"].item() > 0.8
    assert len(audit(clf, X, y, cv=2)) == len(Y)


def test_cell_without_bytes_is_read_from_its_path(tmp_path):
    (tmp_path / "a.png").write_bytes(encode_png(IMAGES[0]))
    cells = [{"bytes": None, "path": str(tmp_path / "a.png")}, None, {"bytes": b"?", "path": "b"}]
    for X in (cells, make_dataset(cells, [0, 1, 2])["image"]):
        assert check_images(X)[0].tolist() == [True, False, False]


def test_dataset_transform_is_applied(dataset):
    def invert_images(batch):
        return {"image": [255 - np.asarray(image) for image in batch["image"]]}

    X = dataset.with_transform(invert_images)["image"]
    assert near_duplicates(X, 255 - IMAGES).tolist() == list(range(len(Y)))


def test_whole_table_raises(dataset):
    for X in (dataset, dataset.to_pandas(), dataset.to_polars()):
        with pytest.raises(ValueError, match="2 columns.*'image', 'label'"):
            make_linear_classifier().fit(X, Y)
    with pytest.raises(TypeError, match="streaming=False"):
        make_linear_classifier().fit(dataset.to_iterable_dataset()["image"], Y)
