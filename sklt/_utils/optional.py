"""Packages that only an extra installs."""

from importlib import import_module
from typing import Any

_PACKAGES = {"plot": "matplotlib pandas", "onnx": "onnx onnxruntime onnxscript"}


def import_optional(module: str, extra: str = "plot") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This feature requires {module.partition('.')[0]}, from sklt's {extra} extra: "
            f"pip install {_PACKAGES[extra]}."
        ) from error
