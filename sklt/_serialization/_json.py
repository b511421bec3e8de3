"""Parameters as JSON. Decoding instantiates only classes from an allowlist."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from imblearn import combine, over_sampling, under_sampling
from imblearn.base import BaseSampler
from sklearn.base import BaseEstimator

from .. import augment, backbones, losses, rebalance, samplers
from ..backbones._spec import DIRECTORY_PREFIX, OMITTED_PATH

_LOCAL_PARAMS = ("callbacks", "checkpoint", "memory")


@cache
def get_allowed_classes() -> dict[str, type]:
    """Return the classes that a file may name, by their public names."""
    # The estimators lie above this layer, so they are looked up by their public names.
    package = import_module("sklt")
    public = {f"sklt.{name}": getattr(package, name) for name in package.__all__}
    allowed = {name: value for name, value in public.items() if isinstance(value, type)}
    bases = dict.fromkeys([augment, backbones, losses, rebalance, samplers], BaseEstimator)
    bases |= dict.fromkeys([combine, over_sampling, under_sampling], BaseSampler)
    for module, base in (bases | {torch.optim: torch.optim.Optimizer}).items():
        for name, value in vars(module).items():
            if isinstance(value, type) and issubclass(value, base):
                allowed[f"{module.__name__}.{name}"] = value
    return allowed


def strip_local_params(params: dict[str, Any], cls: type | None = None) -> dict[str, Any]:
    """Reset the parameters that belong to one machine or run: a file must hold no local path."""
    params = params | dict.fromkeys(params.keys() & _LOCAL_PARAMS)
    # Not None, with which a refit would silently start from the hub's weights.
    if cls is backbones.Pretrained and params.get("weights") is not None:
        params["weights"] = OMITTED_PATH
    for name in params.keys() & {"backbone", "name"}:
        if isinstance(params[name], str) and DIRECTORY_PREFIX in params[name]:
            params[name] = "".join(params[name].partition(DIRECTORY_PREFIX)[:2]) + OMITTED_PATH
    return {k: OMITTED_PATH if isinstance(v, os.PathLike) else v for k, v in params.items()}


def to_json(value: Any, parameter: str) -> Any:
    """Return `value` as JSON values, or raise an error that names `parameter`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, np.random.RandomState):
        # Its state has advanced since the fit, so it could not reproduce the fit.
        return None
    if isinstance(value, list):
        return [to_json(item, parameter) for item in value]
    if isinstance(value, tuple):
        return {"tuple": to_json(list(value), parameter)}
    if hasattr(value, "keys") and hasattr(value, "items") and not callable(value):
        return {"dict": [to_json(list(pair), parameter) for pair in value.items()]}
    if isinstance(value, np.ndarray | torch.Tensor):
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
        dtype = "U" if array.dtype.kind == "U" else array.dtype.str
        return {"array": to_json(array.tolist(), parameter), "dtype": dtype}
    for name, cls in get_allowed_classes().items():
        if value is cls:
            return {"class": name}
        if cls is value.__class__ and hasattr(value, "get_params"):
            params = strip_local_params(value.get_params(deep=False), cls)
            return {"object": name, "params": to_json(params, parameter)}
    raise ValueError(
        f"Cannot save {parameter}: {type(getattr(value, 'module', value)).__name__} is neither "
        "data nor a built-in strategy. Use pickle or joblib for this model."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(from_json(value["tuple"]))
    if "dict" in value:
        return dict(from_json(value["dict"]))
    if "array" in value:
        # A dtype such as "U999999999" would make a few bytes of JSON allocate gigabytes.
        if np.dtype(value["dtype"]).itemsize > np.dtype(np.longdouble).itemsize:
            raise ValueError(f"an array has the unsupported dtype {value['dtype']!r}")
        return np.array(from_json(value["array"]), dtype=value["dtype"])
    if "class" in value:
        return get_allowed_classes()[value["class"]]
    cls = get_allowed_classes()[value["object"]]
    return cls(**strip_local_params(from_json(value["params"]), cls))
