"""Saved models: one safetensors file, with JSON in its metadata."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from sklearn.utils.validation import check_is_fitted

from .._utils.atomic import write_file_atomically
from .._utils.device import explain_out_of_memory, resolve_device
from .._utils.params import check_number, is_auto
from .._utils.version import __version__
from ._migrations import FORMAT_VERSION, migrate_description
from ._schema import Tensors, deserialize_estimator, serialize_estimator

MAX_HEADER_BYTES = 64 * 2**20
# What a malformed description can raise while the estimator is built from it.
_FORMAT_ERRORS = (SafetensorError, ValueError, LookupError, TypeError, RuntimeError, AttributeError)


def save(estimator: Any, path: str | os.PathLike[str]) -> None:
    check_is_fitted(estimator)
    tensors: Tensors = {}
    description = json.dumps(serialize_estimator(estimator, tensors))
    metadata = {
        "format": "sklt",
        "format_version": str(FORMAT_VERSION),
        "sklt_version": __version__,
        "model": description,
        "sha256": _compute_checksum(description, tensors),
    }
    content = safetensors.torch.save(tensors, metadata)
    if _parse_header_size(content) > MAX_HEADER_BYTES:
        raise ValueError(
            f"Cannot save {path}: its header of {_parse_header_size(content):,} bytes exceeds "
            f"the limit of {MAX_HEADER_BYTES:,}. Use pickle or joblib for this model."
        )
    write_file_atomically(Path(path).expanduser().resolve(), content)


def load(path: str | os.PathLike[str], *, device: Any = "auto") -> Any:
    """Read a model that `save` wrote. No code from the file runs, and no network is used.

    Parameters
    ----------
    path : path
    device : str or torch.device, default="auto"
        The device for prediction. "auto" follows the model's `device` parameter, if
        that device is available.

    Returns
    -------
    estimator
        Of the class that was saved.
    """
    file = Path(path).expanduser()
    resolved_device = None if is_auto(device) else resolve_device(device)
    with file.open("rb") as stream:
        header_size = _parse_header_size(stream.read(8))
    try:
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(f"its header exceeds the limit of {MAX_HEADER_BYTES:,} bytes")
        with safetensors.safe_open(file, "pt") as reader, explain_out_of_memory():
            metadata = reader.metadata() or {}
            if metadata.get("format") != "sklt":
                raise ValueError("it has no sklt metadata")
            version = check_number("format_version", int(metadata["format_version"]), 1)
            if version <= FORMAT_VERSION:
                tensors = {name: reader.get_tensor(name) for name in reader.keys()}  # noqa: SIM118
                if _compute_checksum(metadata["model"], tensors) != metadata["sha256"]:
                    raise ValueError("its sha256 checksum does not match its content")
                description = migrate_description(metadata["model"], version, tensors)
                return deserialize_estimator(description, tensors, resolved_device)
    except _FORMAT_ERRORS as error:
        raise ValueError(f"{file} is damaged, or is not a saved sklt model: {error}.") from error
    raise ValueError(
        f"{file} has format_version={version}, from a newer sklt; sklt {__version__} "
        f"reads versions 1 to {FORMAT_VERSION}. Upgrade sklt."
    )


def _parse_header_size(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


def _compute_checksum(description: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
