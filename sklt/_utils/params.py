"""Resolution of strategy names, and validation of parameters."""

import difflib
import math
from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from .callback_params import close_summary_writers, get_callback_params, set_callback_params

# The parameters that take a name, and the package whose `from_name` reads it.
_PACKAGES = {
    "augment": "sklt.augment",
    "backbone": "sklt.backbones",
    "loss": "sklt.losses",
    "rebalance": "sklt.rebalance",
    "sampler": "sklt.samplers",
}


def resolve_strategy(parameter: str, value: Any) -> Any:
    """Return a fresh object for a name, and any other value unchanged."""
    if isinstance(value, type):
        raise TypeError(
            f"{parameter} must be an instance, got the class {value.__name__}. "
            f"Write {parameter}={value.__name__}()."
        )
    if isinstance(value, str):
        return import_module(_PACKAGES[parameter]).from_name(value)
    return value


class NamedParamsEstimator(BaseEstimator):
    """An estimator on which `loss__gamma` can be set while `loss` is a name.

    If it has `callbacks`, so can `callbacks__<name>__<parameter>`, as in skorch.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, and with `deep` those of the strategies and callbacks."""
        params = super().get_params(deep)
        return params | get_callback_params(params.get("callbacks")) if deep else params

    def set_params(self, **params: Any) -> Any:
        """Set parameters, turning a name into an object where nested keys need one."""
        nested = {key: params.pop(key) for key in list(params) if key.startswith("callbacks__")}
        if nested:
            callbacks = params.get("callbacks", getattr(self, "callbacks", None))
            params["callbacks"] = set_callback_params(callbacks, nested)
        parents = {key.partition("__")[0] for key in params if "__" in key}
        for parent in parents & _PACKAGES.keys():
            value = params.get(parent, getattr(self, parent, None))
            if value is None or is_auto(value):
                raise ValueError(
                    f"{parent}={value!r} has no nested parameters. Set {parent} to a name or "
                    f"an instance together with {parent}__<parameter>."
                )
            params[parent] = resolve_strategy(parent, value)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Any:
        close_summary_writers(getattr(self, "callbacks", None))
        return super().__sklearn_clone__()


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def check_choice(parameter: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value`, or raise an error that lists `choices` and suggests the closest."""
    if isinstance(value, str | Integral) and value in choices:
        return value
    nearest = difflib.get_close_matches(str(value).lower(), map(str, choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(
        f"Unknown {parameter} {value!r}.{hint} Choose from {', '.join(map(repr, choices))}."
    )


def check_number(
    parameter: str,
    value: Any,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    integer: bool = False,
    above: bool = False,
    below: bool = False,
) -> Any:
    """Return `value` if it is in range; `above` and `below` exclude the bounds."""
    number: Any = value
    if (
        isinstance(value, Integral if integer else Real)
        and math.isfinite(number)
        and (number > low if above else number >= low)
        and (number < high if below else number <= high)
    ):
        return value
    bounds = []
    if low > -math.inf:
        bounds.append(f"{'above' if above else 'at least'} {low}")
    if high < math.inf:
        bounds.append(f"{'below' if below else 'at most'} {high}")
    kind = "an integer" if integer else "a finite number"
    expected = f"{kind}, {' and '.join(bounds)}" if bounds else kind
    raise ValueError(f"{parameter} must be {expected}, got {value!r}.")


def to_host(values: Any) -> Any:
    """Return a tensor on the CPU without gradients, and any other value unchanged."""
    return values.detach().cpu() if hasattr(values, "detach") else values


def check_weights(parameter: str, values: Any, length: int, per: str) -> np.ndarray:
    """Return one finite, non-negative float for each class, row or member."""
    weights = np.asarray(to_host(values), dtype=np.float64)
    if weights.shape != (length,):
        raise ValueError(
            f"{parameter} requires one value for each {per} ({length}), got shape {weights.shape}."
        )
    invalid = ~np.isfinite(weights) | (weights < 0)
    if invalid.any():
        raise ValueError(f"{parameter} must be finite and non-negative, got {weights[invalid][0]}.")
    if not weights.any():
        raise ValueError(f"{parameter} is all zero: at least one weight must be positive.")
    return weights


def resolve_per_class(parameter: str, values: Any, classes: np.ndarray) -> np.ndarray:
    """Return weights in class order, from a sequence or a mapping by label.

    A mapping may hold more labels than `classes`, since a fold can lack a class.
    """
    if hasattr(values, "keys"):
        by_label: Mapping[Any, float] = dict(values)
        missing = [label for label in classes.tolist() if label not in by_label]
        if missing:
            raise ValueError(f"{parameter} has no entry for {format_items(missing)}.")
        values = [by_label[label] for label in classes.tolist()]
    return check_weights(parameter, values, len(classes), "class")


def check_known_labels(
    parameter: str, labels: Iterable[Any], classes: np.ndarray, noun: str = "classes"
) -> None:
    """Raise if a parameter names a label that is not among `classes`."""
    known_labels = dict.fromkeys(classes.tolist())
    if unknown := [label for label in labels if label not in known_labels]:
        raise ValueError(
            f"{parameter} has the unknown {noun} {format_items(unknown)}. "
            f"The {noun} are {format_items(known_labels)}."
        )


def format_items(items: Iterable[Any], limit: int = 10) -> str:
    """Return the first few items, for a message."""
    items = list(items)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(repr, items[:limit])) + more
