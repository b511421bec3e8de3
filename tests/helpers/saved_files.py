"""Saved models of earlier format versions, and modified copies of them."""

import hashlib
import json
from pathlib import Path

import safetensors.torch

FORMATS = Path(__file__).parents[1] / "formats"


def write_modified_copy(saved, file, mutate):
    """Write a copy of a saved model, with a changed description and a matching checksum."""
    tensors = safetensors.torch.load_file(saved)
    with safetensors.safe_open(saved, "pt") as reader:
        metadata = reader.metadata()
    description = json.loads(metadata["model"])
    mutate(description, tensors)
    metadata["model"] = json.dumps(description)
    digest = hashlib.sha256(metadata["model"].encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    safetensors.torch.save_file(tensors, file, {**metadata, "sha256": digest.hexdigest()})
    return file
