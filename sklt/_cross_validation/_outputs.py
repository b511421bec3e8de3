"""Reading any fitted classifier: its outputs, its decision rule and the prior that it assumes."""

from collections.abc import Collection
from typing import Any

import numpy as np

from .._classifier import LongTailImageClassifier
from .._estimator import ImageEstimator, get_fitted_model, run_model
from .._model import Decision, FittedModel
from .._tagger import LongTailImageTagger
from ._chunks import Outputs, ScoredRows

# Forests and neighbours give exact zeros, of which one would outweigh all other rows.
_MIN_PROBABILITY = 1e-6
# A subclass may override `predict_proba`, so only these exact types skip it.
_IMAGE_ESTIMATORS = (LongTailImageClassifier, LongTailImageTagger)


def compute_outputs(fitted: Any, X: Any, methods: Collection[str]) -> Outputs:
    """Return the outputs of `methods`. `score_samples` defaults to the maximum probability."""
    if type(fitted) in _IMAGE_ESTIMATORS and "score_samples" in methods:
        # Each public method would run the network again.
        logits, scores = run_model(fitted, FittedModel.compute_scores_and_in_distribution, X)
        probabilities = get_decision(fitted).compute_probabilities(logits)
        return {"predict_proba": probabilities.numpy(), "score_samples": scores.numpy()}
    available = [name for name in methods if name != "score_samples" or hasattr(fitted, name)]
    outputs = {name: np.asarray(getattr(fitted, name)(X)) for name in available}
    if len(available) < len(methods):
        outputs["score_samples"] = outputs["predict_proba"].max(1)
    return {name: v if name == "predict" else v.astype(np.float64) for name, v in outputs.items()}


def get_decision(fitted: Any) -> Decision:
    """Return the rule behind a classifier's probabilities, as far as it is known."""
    final = fitted.steps[-1][1] if hasattr(fitted, "steps") else fitted
    if isinstance(final, ImageEstimator):
        return get_fitted_model(final).decision
    return Decision(np.asarray(final.classes_))


def estimate_prior(
    fitted: Any, scored: ScoredRows, weights: np.ndarray, class_counts: np.ndarray
) -> np.ndarray:
    """Return the class prior that a classifier's held-out probabilities assume.

    If the classifier does not report it, it is uniform or proportional to `class_counts`:
    dividing out the correct one leaves the lower balanced log loss under the row `weights`.
    """
    decision = get_decision(fitted)
    for prior in (decision.target_prior, decision.prior):
        if prior is not None:
            return prior
    priors = np.array([np.ones(len(class_counts)), np.maximum(class_counts, 1)])
    priors /= priors.sum(1, keepdims=True)
    totals = np.concatenate([chunk @ (1 / priors.T) for _, chunk in scored.iterate_probabilities()])
    balanced = scored.label_probabilities / priors[:, scored.codes] / totals.T
    class_weights = np.bincount(scored.codes, weights)[scored.codes]
    weights = np.divide(weights, class_weights, out=np.zeros(len(weights)), where=weights > 0)
    return priors[np.argmax(np.log(np.maximum(balanced, _MIN_PROBABILITY)) @ weights)]
