"""The out-of-fold routine for any estimator, behind every tool that cross-validates."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from joblib.parallel import get_active_backend
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from .._images import find_input_duplicates, warn_conflicting_labels
from .._tagger import LongTailImageTagger
from .._targets import (
    Folds,
    Grouping,
    Labels,
    Tags,
    Targets,
    align_columns,
    check_groups,
    get_scored_rows,
    is_multilabel_target,
    make_folds,
)
from .._utils.optional import import_optional
from .._utils.progress import create_progress_bar
from .._utils.rows import as_indexable, count_rows, take_rows
from .._utils.seeds import draw_seed
from ._chunks import Outputs, split_rows
from ._fitting import fit_fold, fit_rows, make_group_params
from ._frozen import select_unseen_rows
from ._outputs import compute_outputs
from ._sharing import clone_for_folds, get_verbosity, share_cache


class CrossValidation:
    """Validated data and its folds. The constructor trains nothing.

    A `FrozenEstimator` has no folds: it scores the rows that it is not known to have trained on.
    `candidates` are the estimators to cross-validate in place of `estimator`, if any.

    Attributes
    ----------
    X, y, groups
        The arguments of `fit`.
    targets : Targets
        `y`, with the grouping of the rows.
    rows : ndarray
        The held-out rows, fold after fold. A user's splitter may repeat some.
    fit_times : list of float
        The seconds that each fold's fit took in the last `iterate_folds`.
    """

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        groups: Any,
        cv: Any,
        seed: int,
        candidates: Collection[Any] = (),
    ) -> None:
        self.is_frozen = isinstance(estimator, FrozenEstimator) and not candidates
        self.estimator = estimator = estimator.estimator if self.is_frozen else estimator
        self.X = X = X.tocsr() if sparse.issparse(X) else as_indexable(X)
        targets_class: type[Targets] = Tags if is_multilabel(estimator, y) else Labels
        if self.is_frozen:
            check_is_fitted(estimator)
            classes = np.asarray(estimator.classes_)
            targets = targets_class.from_known_classes(classes, y, count_rows(X), "y")
        else:
            targets = targets_class.from_input(y, count_rows(X), None)[0]
        self.y, self.groups = _convert_to_fit_input(targets), check_groups(groups, len(targets))
        self.seed, self.rng = seed, np.random.default_rng(seed)
        duplicate_ids = find_input_duplicates(X, candidates or [estimator], targets.label_set_ids)
        self.grouping = Grouping(duplicate_ids, self.groups)
        self.targets = targets.with_grouping(self.grouping)
        if self.is_frozen:
            self.rows = select_unseen_rows(estimator, X, targets.strata)
        else:
            self.folds = make_folds(cv, X, groups, targets, self.grouping, self.rng)
            self.rows = get_scored_rows(self.folds)
        self.unscored_rows = np.setdiff1d(np.arange(len(targets)), self.rows)

    def warn_conflicting_labels(self) -> None:
        labels = self.targets.label_names
        warn_conflicting_labels(self.grouping.duplicate_ids, labels, np.arange(len(labels)))

    def compute_group_ids(self) -> np.ndarray:
        """Return `groups`, or else ids shared by the near-duplicates that have equal targets."""
        if self.groups is not None:
            return self.groups
        return self.grouping.compute_sample_ids(self.targets.label_set_ids)

    def compute_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return weights for `rows`, which may repeat, that sum to 1 over each sample."""
        distinct, inverse, repeats = np.unique(rows, return_inverse=True, return_counts=True)
        grouping, codes = self.grouping.select_rows(distinct), self.targets.strata[distinct]
        return (grouping.compute_sample_weights(codes) / repeats)[inverse]

    def count_training_data(self, fitted: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's training rows and independent samples, as far as they are known."""
        row_counts = getattr(fitted, "class_counts_", self.targets.counts)
        if self.is_frozen and hasattr(fitted, "class_counts_"):
            return row_counts, row_counts
        return row_counts, self.targets.sum_by_class(self.targets.group_weights)

    @contextmanager
    def fit_all_rows(self) -> Iterator[Any]:
        """Yield the estimator as fitted on every row. Fits within the block share its cache."""
        if self.is_frozen:
            yield self.estimator
            return
        estimator = clone(self.estimator)
        with share_cache([estimator], self.seed):
            # This precedes the folds, since it reports the embedding and resolves the plan.
            yield fit_rows(estimator, self.X, self.y, make_group_params(estimator, self.groups))

    def iterate_held_out(
        self,
        fitted: Any,
        methods: Collection[str],
        folds: Folds | None = None,
        n_jobs: int | None = None,
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Yield chunks of held-out rows with their outputs, for the result of `fit_all_rows`."""
        if self.is_frozen:
            yield from self.iterate_outputs(fitted, methods, self.rows)
            return
        folds = folds or self.folds
        with create_progress_bar(get_verbosity(fitted), "Cross-fitting", len(folds), "fit") as bar:
            yield from self.iterate_folds(clone_for_folds(fitted), methods, folds, n_jobs, bar)

    def iterate_folds(
        self, estimator: Any, methods: Collection[str], folds: Folds, n_jobs: int | None, bar: Any
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Fit a clone on each fold, and yield chunks of its test rows with their outputs.

        Workers return models, not outputs, so that only one chunk of probabilities is in memory.
        """
        data = self.X, self.y, make_group_params(estimator, self.groups), self.targets.classes
        # The multiprocessing backend cannot return results one by one.
        is_streamed = get_active_backend()[0].supports_return_generator
        fits = Parallel(n_jobs, return_as="generator" if is_streamed else "list")(
            delayed(fit_fold)(clone(estimator), *data, train) for train, _ in folds
        )
        self.fit_times: list[float] = []
        for (fitted, fit_time), (_, test) in zip(fits, folds):
            self.fit_times.append(fit_time)
            yield from self.iterate_outputs(fitted, methods, test)
            bar.update()

    def iterate_outputs(
        self, fitted: Any, methods: Collection[str], rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Yield chunks of `rows` with their outputs. Probabilities have a column for each class."""
        classes = self.targets.classes
        for chunk in split_rows(rows, len(classes)):
            is_all_rows = np.array_equal(chunk, np.arange(len(self.y)))
            X = self.X if is_all_rows else take_rows(self.X, chunk)
            outputs = compute_outputs(fitted, X, methods)
            if "predict_proba" in outputs and not self.targets.is_multilabel:
                probabilities = outputs["predict_proba"]
                outputs["predict_proba"] = align_columns(probabilities, fitted.classes_, classes)
            yield chunk, outputs


def check_single_label(estimator: Any, y: Any) -> None:
    """Raise if `estimator` or `y` is multi-label, for the tools that do not support that."""
    if is_multilabel(estimator, y):
        raise ValueError(
            "estimator must be a classifier, and y one label for each image: multi-label "
            "targets are not supported here. For one tag, pass a LongTailImageClassifier "
            "and a binary y."
        )


def concatenate_outputs(chunks: Iterable[tuple[np.ndarray, Outputs]]) -> Outputs:
    outputs = [chunk for _, chunk in chunks]
    return {name: np.concatenate([chunk[name] for chunk in outputs]) for name in outputs[0]}


def resolve_seed(estimator: Any, random_state: Any) -> int:
    """Return a seed from `random_state`, or from the estimator's own if that is None."""
    own_state = getattr(estimator, "random_state", None)
    return draw_seed(own_state if random_state is None else random_state)


def check_has_probabilities(estimator: Any) -> None:
    if not hasattr(estimator, "predict_proba"):
        raise TypeError(
            f"estimator must be a classifier with predict_proba, got {estimator!r}. "
            "CalibratedClassifierCV adds that method to a classifier."
        )


def is_multilabel(estimator: Any, y: Any) -> bool:
    """Rows of one tag each are multi-label too, if `estimator` contains a tagger."""
    parts = [estimator, *(estimator.get_params().values() if hasattr(estimator, "fit") else ())]
    return any(isinstance(part, LongTailImageTagger) for part in parts) or is_multilabel_target(y)


def _convert_to_fit_input(targets: Targets) -> Any:
    if not targets.is_multilabel:
        return targets.original_labels
    # A frame keeps every tag, under its name, in a fold that has no image of it.
    matrix = targets.original_labels.toarray()
    return import_optional("pandas").DataFrame(matrix, columns=targets.classes)
