"""Cross-validated reports, and paired comparisons of strategies on the same folds."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.metrics import check_scoring
from torch import nn

from ._cross_validation import (
    ComparisonMetric,
    CrossValidation,
    Outputs,
    TagKFold,
    check_has_probabilities,
    compute_interval_margins,
    concatenate_outputs,
    cross_val_report,
    find_param,
    is_multilabel,
    is_significantly_better,
    share_work,
)
from ._utils.optional import import_optional
from ._utils.progress import create_progress_bar

if TYPE_CHECKING:
    import pandas as pd

__all__ = [
    "DEFAULT_STRATEGIES",
    "DEFAULT_TAG_STRATEGIES",
    "TagKFold",
    "compare_strategies",
    "cross_val_report",
]

_BASELINE = {"sampler": None, "loss": "cross_entropy", "rebalance": None}
#: One of each family, the default first. The two with plain cross-entropy share a first stage.
DEFAULT_STRATEGIES: dict[str, dict[str, Any]] = {
    "balanced_softmax": {**_BASELINE, "loss": "balanced_softmax"},
    "cross_entropy": _BASELINE,
    "crt": {**_BASELINE, "rebalance": "crt"},
    "balanced_sampler": {**_BASELINE, "sampler": "balanced"},
    "ldam_drw": {**_BASELINE, "loss": "ldam_drw"},
}
#: The same for a tagger.
DEFAULT_TAG_STRATEGIES: dict[str, dict[str, Any]] = {
    "bce": {"sampler": None, "loss": "bce"},
    "asymmetric": {"sampler": None, "loss": "asymmetric"},
    "distribution_balanced": {"sampler": "balanced", "loss": "distribution_balanced"},
    "repeat_factor": {"sampler": "repeat_factor", "loss": "bce"},
}


def compare_strategies(
    estimator: Any,
    X: Any,
    y: Any,
    strategies: Any = None,
    cv: Any = 3,
    groups: Any = None,
    scoring: Any = None,
    *,
    n_jobs: int | None = None,
    random_state: int = 0,
    verbose: bool | str = "auto",
) -> "pd.DataFrame":
    """Cross-validate several strategies on the same folds, and rank them.

    Scores are computed once, on the pooled out-of-fold predictions, since a fold
    alone may hold one image of a rare class, or none.

    Parameters
    ----------
    estimator : estimator
        What the strategies' parameters are set on. `backbone="auto"` is resolved
        once, on all of `X`. Without `memory`, a temporary cache is used.
    X, y
        As in `fit`.
    strategies : dict, list or None, default=None
        Each is a dict of parameters, or a whole estimator such as an
        imbalanced-learn pipeline. The keys of a dict name the rows. None is
        `DEFAULT_STRATEGIES`, or for tags `DEFAULT_TAG_STRATEGIES`.
    cv : int or splitter, default=3
        A number gives shuffled, stratified folds that keep groups and
        near-duplicates together. A class of one image, or in one group, is not
        scored. With a splitter, near-duplicates of a fold's training images are not scored.
    groups : array-like of shape (n_samples,), default=None
        They reach the splitter, and each `fit` that takes them. In the scores and intervals,
        a group's rows of one class count as one sample, as do near-duplicates without `groups`.
    scoring : str, scorer, list, dict or None, default=None
        Further columns, also computed on the pooled predictions. The first ranks
        the strategies; None ranks by balanced accuracy.
    n_jobs : int or None, default=None
        Folds to run at a time.
    random_state : int, default=0
        Seeds the folds, the intervals, and sklt classifiers that have no seed.
    verbose : bool or "auto", default="auto"

    Returns
    -------
    DataFrame
        Best first: `balanced_accuracy`, `head_accuracy`, `tail_accuracy`; `spread`, the
        first's standard deviation over folds; `difference` from the best in the ranking
        score, with its paired 95% interval, `difference_low` to `difference_high`;
        `fit_time`, in seconds a fold, where shared work counts for the first to need
        it; the `backbone` that each was compared on; and your scores.

        For tags, mean average precision takes the place of accuracy, as `average_precision`,
        `head_average_precision` and `tail_average_precision`; `f1` and `tail_f1` are added.

        `attrs["recommended"]` names the strategy to use: the default, unless the best
        is significantly better. The default is the strategy `{}`, or else the first.
        `attrs` also has `ranked_by`, `unscored_classes` and `unscored_rows` (indices in `X`).

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=10)
    >>> strategies = {"default": {}, "training mix": {"target_prior": "train"}}
    >>> compare_strategies(clf, X, y, strategies, cv=2).attrs["recommended"]
    'default'
    """
    pandas = import_optional("pandas")
    if strategies is None:
        strategies = DEFAULT_TAG_STRATEGIES if is_multilabel(estimator, y) else DEFAULT_STRATEGIES
    scorers = _resolve_scorers(scoring)
    candidates, default_name = _create_candidates(estimator, strategies)
    data = CrossValidation(estimator, X, y, groups, cv, random_state, candidates.values())
    data.warn_conflicting_labels()
    metric = ComparisonMetric(data)
    scores: dict[str, Any] = {k: partial(metric.apply_scorer, v) for k, v in scorers.items()}
    default_score = scores.setdefault(metric.columns[0], metric.compute_score)
    indices = np.arange(len(data.rows))
    fold_indices = np.split(indices, np.cumsum([len(test) for _, test in data.folds])[:-1])

    outputs: dict[Any, Outputs] = {}
    summaries = {}
    with (
        share_work(candidates.values(), data.X, data.y, data.groups, data.seed),
        create_progress_bar(verbose, "Comparing", len(candidates) * len(data.folds), "fit") as bar,
    ):
        # One strategy at a time, so that the next one finds the cache filled.
        for name, candidate in candidates.items():
            methods = ["predict"]
            if data.targets.is_multilabel or (scorers and hasattr(candidate, "predict_proba")):
                check_has_probabilities(candidate)
                methods.append("predict_proba")
            chunks = data.iterate_folds(candidate, methods, data.folds, n_jobs, bar)
            outputs[name] = pooled = concatenate_outputs(chunks)
            summaries[name] = {
                **dict.fromkeys(metric.columns),
                "spread": np.nanstd([default_score(pooled, fold) for fold in fold_indices]),
                "fit_time": np.mean(data.fit_times),
                "backbone": _get_backbone_name(candidate),
                **metric.summarize_outputs(pooled),
                **{column: score(pooled, indices) for column, score in scores.items()},
            }

    ranked_by, score = next(iter(scores.items()))
    table = pandas.DataFrame.from_dict(summaries, orient="index")
    table = table.sort_values(ranked_by, ascending=False, kind="stable")
    ranked = [outputs[name] for name in table.index]
    difference = table[ranked_by] - table[ranked_by].iloc[0]
    margins = compute_interval_margins(score, ranked, metric.targets, data.rng)
    table.insert(4, "difference", difference)
    table.insert(5, "difference_low", difference - margins)
    table.insert(6, "difference_high", difference + margins)
    is_default_worse = table["difference_high"][default_name] < 0 and is_significantly_better(
        score, ranked[0], outputs[default_name], metric.targets, data.rng
    )
    table.attrs = {
        "recommended": table.index[0] if is_default_worse else default_name,
        "ranked_by": ranked_by,
        "unscored_classes": metric.targets.classes[metric.targets.counts == 0].tolist(),
        "unscored_rows": data.unscored_rows.tolist(),
    }
    return table.rename_axis("strategy")


def _get_backbone_name(estimator: Any) -> str:
    """Return the name of the backbone in an estimator or its steps, or "" if it has none."""
    backbone = find_param(estimator, "backbone")
    return type(backbone).__name__ if isinstance(backbone, nn.Module) else str(backbone or "")


def _create_candidates(estimator: Any, strategies: Any) -> tuple[dict[Any, Any], Any]:
    """Return an estimator for each strategy by name, and the default's name."""
    is_named = isinstance(strategies, Mapping)
    pairs = strategies.items() if is_named else [(None, strategy) for strategy in strategies]
    candidates: dict[Any, Any] = {}
    default_names = []
    for name, strategy in pairs:
        if isinstance(strategy, Mapping):
            candidate = clone(estimator).set_params(**clone(dict(strategy), safe=False))
            description = ", ".join(f"{k}={v}" for k, v in strategy.items()) or "default"
        elif hasattr(strategy, "fit"):
            candidate = clone(strategy)
            steps = getattr(strategy, "steps", [(None, strategy)])
            description = " + ".join(type(step).__name__ for _, step in steps)
        else:
            raise TypeError(
                "Each item of strategies must be a dict of parameters, such as {'loss': 'focal'}, "
                f"or an estimator; got {strategy!r}."
            )
        name = _make_unique_name(description if name is None else name, candidates)
        candidates[name] = candidate
        if strategy is estimator or strategy == {}:
            default_names.append(name)
    if not candidates:
        raise ValueError("strategies must not be empty. Pass None for DEFAULT_STRATEGIES.")
    return candidates, [*default_names, *candidates][0]


def _resolve_scorers(scoring: Any) -> dict[str, Any]:
    named = dict(scoring) if isinstance(scoring, Mapping) else {}
    if scoring is not None and not isinstance(scoring, Mapping):
        items = sorted(scoring, key=str) if isinstance(scoring, set) else scoring
        for scorer in items if isinstance(items, list | tuple) else [items]:
            name = scorer if isinstance(scorer, str) else getattr(scorer, "__name__", "score")
            named[_make_unique_name(name, named)] = scorer
    return {name: check_scoring(scoring=scorer) for name, scorer in named.items()}


def _make_unique_name(name: Any, existing: dict[Any, Any]) -> Any:
    return f"{name} ({len(existing) + 1})" if name in existing else name
