"""Image classification when some classes are rare."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._utils.version import __version__

if TYPE_CHECKING:
    from ._classifier import LongTailImageClassifier
    from ._serialization import load
    from ._tagger import LongTailImageTagger
    from .conformal import ConformalClassifier
    from .ensemble import BalancedEnsembleClassifier

__all__ = [
    "BalancedEnsembleClassifier",
    "ConformalClassifier",
    "LongTailImageClassifier",
    "LongTailImageTagger",
    "__version__",
    "load",
]

_MODULE_BY_NAME = {
    "BalancedEnsembleClassifier": "ensemble",
    "ConformalClassifier": "conformal",
    "LongTailImageClassifier": "_classifier",
    "LongTailImageTagger": "_tagger",
    "load": "_serialization",
}
_SUBMODULES = [
    "augment",
    "backbones",
    "conformal",
    "datasets",
    "ensemble",
    "inspection",
    "losses",
    "metrics",
    "model_selection",
    "plot",
    "preprocessing",
    "rebalance",
    "samplers",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `sklt.metrics` alone does not pay for importing torch.
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"sklt.{_MODULE_BY_NAME[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"sklt.{name}")
    raise AttributeError(f"module 'sklt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
