"""The encoder of a saved sklt model, as the weights of a new one."""

import os
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_READ_ERRORS = (OSError, SafetensorError)


def load_saved_model(weights: str | os.PathLike[str] | None) -> Any:
    """Return the `FittedModel` in the file `weights`, or None for any other kind of file."""
    if weights is None:
        return None
    file = Path(weights).expanduser()
    try:
        with safe_open(file, "pt") as reader:
            metadata = reader.metadata() or {}
    except _READ_ERRORS:
        return None
    return _load_model(file, metadata.get("sha256")) if metadata.get("format") == "sklt" else None


@lru_cache(maxsize=1)
def _load_model(file: Path, checksum: str | None) -> Any:
    # Serialization lies above this layer, so it is looked up by its public name.
    estimator = import_module("sklt").load(file, device="cpu")
    model = getattr(getattr(estimator, "estimator_", estimator), "_model_", None)
    if model is None or not model.backbone.pretrained:
        content = type(model.backbone if model else estimator).__name__
        raise ValueError(
            f"weights={str(file)!r} holds a {content}. Only the encoder of a single model with "
            "a Pretrained backbone can be reused."
        )
    return model
