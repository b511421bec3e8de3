"""Validation of a saved model's description and weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from .._utils.params import check_number, check_weights
from .._utils.seeds import fork_random_state_exclusively

_MAX_DERIVED_BUFFER_BYTES = 256 * 2**20


def load_module(
    build: Callable[[], nn.Module], weights: dict[str, torch.Tensor], rebuild: bool = False
) -> Any:
    """Return `build()` with `weights` loaded. No layer is allocated unless their shapes match.

    `rebuild` is for modules that may hold tensors outside their weights and buffers.
    """
    with fork_random_state_exclusively(0), torch.device("meta"):
        module = build()
    expected = module.state_dict()
    for name in sorted(expected.keys() | weights.keys()):
        shapes = [tuple(t[name].shape) if name in t else None for t in (expected, weights)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} is described with shape {shapes[0]}, but has {shapes[1]}")
        # -inf is valid: it excludes an entry in a mask or a bias.
        if not (weights[name] < math.inf).all():
            raise ValueError(f"{name} is not finite")
    # Such as attention masks, which follow from the image size and are not stored.
    derived = [buffer for name, buffer in module.named_buffers() if name not in expected]
    if sum(buffer.nbytes for buffer in derived) > _MAX_DERIVED_BUFFER_BYTES:
        raise ValueError(
            f"its image_size requires over {_MAX_DERIVED_BUFFER_BYTES:,} bytes of buffers"
        )
    if rebuild or derived:
        with fork_random_state_exclusively(0):
            module = build()
    else:
        module.to_empty(device="cpu")
    module.load_state_dict(weights)
    return module


def check_model_fields(fields: dict[str, Any], n_classes: int) -> None:
    """Reject values that would turn every probability into NaN, or reverse their order."""
    check_number("temperature", fields["decision"]["temperature"], 0, above=True)
    check_number("flip_weight", fields["flip_weight"], 0)
    for name in ("gain", "scale"):
        check_number(f"head.{name}", fields["head"][name], 0, above=True)
    if fields["decision"]["prior"] is not None:
        check_weights("prior", fields["decision"]["prior"], n_classes, "class")
    for name in fields["decision"].keys() & {"slopes", "offsets", "thresholds"}:
        values = fields["decision"][name]
        if values.shape != (n_classes,) or not np.isfinite(values).all():
            raise ValueError(f"{name} must hold {n_classes} finite numbers, one for each tag")
    for length in (*fields["format"]["shape"], *fields["format"]["size"]):
        check_number("each image dimension", length, 1, integer=True)
    if np.dtype(fields["format"]["dtype"]).kind not in "biuf":
        raise ValueError(f"the pixel dtype {fields['format']['dtype']!r} is not numeric")
    low = check_number("range.low", fields["range"]["low"])
    check_number("range.high", fields["range"]["high"], low, above=True)


def check_classes(fitted: dict[str, Any], n_members: int) -> None:
    """Reject labels, class counts and member weights of inconsistent lengths."""
    classes = np.asarray(fitted["classes_"])
    if classes.shape != (len(np.unique(classes)),):
        raise ValueError("classes_ must be a 1-D array of distinct labels")
    check_weights("class_counts_", fitted["class_counts_"], len(classes), "class")
    if "weights_" in fitted:
        check_weights("weights_", fitted["weights_"], n_members, "member")


def check_thresholds(fitted: dict[str, Any], classes: np.ndarray) -> None:
    """Reject conformal thresholds that are negative, NaN or not one for each of `classes`."""
    thresholds = np.asarray(fitted["thresholds_"], dtype=float)
    if not np.array_equal(fitted["classes_"], classes) or thresholds.shape != classes.shape:
        raise ValueError("thresholds_ does not match classes_")
    if not (thresholds >= 0).all():
        raise ValueError("thresholds_ has a negative or NaN value")
    if fitted["novelty_threshold_"] is not None:
        check_number("novelty_threshold_", fitted["novelty_threshold_"])
