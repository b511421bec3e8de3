"""Long-tailed digits, CIFAR and MNIST, each with a balanced test set."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import get_data_home, load_digits
from sklearn.utils import Bunch

from .._utils.rows import split_rows_by_class
from ._long_tail import make_long_tail

type Directory = str | os.PathLike[str] | None
_TEST_DIGITS_PER_CLASS = 50


def load_digits_lt(imbalance_factor: float = 20, *, return_X_y: bool = False, **split: Any) -> Any:
    """Return scikit-learn's 8×8 digits, subsampled to a long tail. Nothing is downloaded.

    Parameters
    ----------
    imbalance_factor : float, default=20
        The largest class's size over the smallest's.
    return_X_y : bool, default=False
        Return only the training images and labels.
    **split
        Further arguments of `make_long_tail`.

    Returns
    -------
    Bunch
        `X` (uint8 images), `y`, a balanced `X_test` and `y_test`, and `class_names`.

    Examples
    --------
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> digits.X.shape[1:], len(digits.y_test)
    ((8, 8), 500)
    """
    digits = load_digits()
    images, y = np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target
    rng, test = np.random.RandomState(0), np.zeros(len(y), dtype=bool)
    for rows in split_rows_by_class(y):
        test[rng.permutation(rows)[:_TEST_DIGITS_PER_CLASS]] = True
    parts = (images[~test], y[~test]), (images[test], y[test])
    return _make_bunch(*parts, digits.target_names.astype(str), imbalance_factor, return_X_y, split)


def fetch_cifar10_lt(
    imbalance_factor: float = 100,
    *,
    data_home: Directory = None,
    return_X_y: bool = False,
    **split: Any,
) -> Any:
    """Return CIFAR-10-LT, downloading CIFAR-10 if necessary.

    The files are stored in `data_home`, by default scikit-learn's. The other parameters
    and the result are as in `load_digits_lt`.

    References
    ----------
    A. Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", technical
    report, University of Toronto, 2009.

    K. Cao et al., "Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss",
    NeurIPS 2019.
    """
    return _make_bunch(*_fetch_splits("CIFAR10", data_home), imbalance_factor, return_X_y, split)


def fetch_cifar100_lt(
    imbalance_factor: float = 100,
    *,
    data_home: Directory = None,
    return_X_y: bool = False,
    **split: Any,
) -> Any:
    """Return CIFAR-100-LT; see `fetch_cifar10_lt`.

    References
    ----------
    A. Krizhevsky, "Learning Multiple Layers of Features from Tiny Images", technical
    report, University of Toronto, 2009.

    K. Cao et al., "Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss",
    NeurIPS 2019.
    """
    return _make_bunch(*_fetch_splits("CIFAR100", data_home), imbalance_factor, return_X_y, split)


def fetch_mnist_lt(
    imbalance_factor: float = 100,
    *,
    data_home: Directory = None,
    return_X_y: bool = False,
    **split: Any,
) -> Any:
    """Return MNIST (LeCun, Cortes and Burges) with a long tail; see `fetch_cifar10_lt`.

    References
    ----------
    Y. LeCun, L. Bottou, Y. Bengio and P. Haffner, "Gradient-Based Learning Applied to
    Document Recognition", Proceedings of the IEEE 86, 1998.
    """
    return _make_bunch(*_fetch_splits("MNIST", data_home), imbalance_factor, return_X_y, split)


def _fetch_splits(name: str, data_home: Directory) -> tuple[Any, Any, list[str]]:
    from torchvision import datasets

    root = Path(get_data_home(data_home))
    try:
        train, test = (getattr(datasets, name)(root, train=t, download=True) for t in (True, False))
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Could not download {name} ({error}). To work offline, put torchvision's "
            f"files for it in {root}, or pass their directory as data_home."
        ) from error
    splits = [(np.asarray(part.data), np.asarray(part.targets)) for part in (train, test)]
    return splits[0], splits[1], train.classes


def _make_bunch(
    train: Any, test: Any, names: Any, factor: float, return_X_y: bool, split: dict[str, Any]
) -> Any:
    X, y = make_long_tail(train[0], train[1], factor, **split)
    bunch = Bunch(X=X, y=y, X_test=test[0], y_test=test[1], class_names=np.array(names))
    return (X, y) if return_X_y else bunch
