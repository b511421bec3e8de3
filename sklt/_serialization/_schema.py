"""The schema of a saved estimator, in the current format version.

Every key is listed explicitly, so that a change to a class cannot alter the format by accident.
"""

from functools import partial
from typing import Any

import torch

from .._images import InputFormat, PixelRange
from .._model import Decision, FittedModel, Head, InDistributionScorer, Network, TagDecision
from .._utils.device import is_available, resolve_device, resolve_precision
from .._utils.estimators import snapshot_params
from .._utils.params import is_auto
from ._json import from_json, get_allowed_classes, strip_local_params, to_json
from ._validation import check_classes, check_model_fields, check_thresholds, load_module

type Tensors = dict[str, torch.Tensor]

_FORMAT_KEYS = "kind shape channels_first size deep resize rounds dtype has_alpha"
_RANGE_KEYS = "low high integers whole floor ceiling exceeded_white is_signed"
_HEAD_KEYS = "gain scale unit cosine sigmoid"
_DECISION_KEYS = {
    Decision: "prior temperature",
    TagDecision: "prior temperature slopes offsets thresholds",
}
# The attribute that a key holds, where their names differ.
_ATTRIBUTE_NAMES = {
    "deep": "is_high_bit_depth",
    "integers": "has_integer_dtype",
    "whole": "has_integer_values",
}
_SCORER_PREFIX = "familiarity."


def serialize_estimator(estimator: Any, tensors: Tensors, prefix: str = "") -> dict[str, Any]:
    """Return a fitted estimator as JSON values, and add its weights to `tensors`."""
    class_name = f"sklt.{type(estimator).__name__}"
    if (class_name, type(estimator)) not in get_allowed_classes().items():
        raise ValueError(
            f"save does not support {type(estimator).__name__}. Use pickle or joblib for it."
        )
    params = strip_local_params(estimator._params_)
    if "target_prior" in params:
        # The only parameter that takes effect without a refit.
        params["target_prior"] = estimator.target_prior
    names = estimator._saved_attributes
    fitted = {name: getattr(estimator, name) for name in names if hasattr(estimator, name)}
    node = {"class": class_name, "params": encode_values(params), "fitted": encode_values(fitted)}
    if hasattr(estimator, "estimator_"):
        return {**node, "wraps": serialize_estimator(estimator.estimator_, tensors, prefix)}
    if hasattr(estimator, "estimators_"):
        members = [
            serialize_estimator(member, tensors, f"{prefix}{index}.")
            for index, member in enumerate(estimator.estimators_)
        ]
        return {**node, "members": members}
    model = estimator._model_
    scorer_weights = model.in_distribution_scorer.state_dict(prefix=_SCORER_PREFIX)
    for key, tensor in (model.network.state_dict() | scorer_weights).items():
        tensors[prefix + key] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return {**node, "model": encode_values(_get_model_fields(model))}


def deserialize_estimator(
    node: dict[str, Any], tensors: Tensors, device: torch.device | None
) -> Any:
    """Invert `serialize_estimator`. With `device=None`, the saved `device` parameter applies."""
    params = strip_local_params(decode_values(node["params"]))
    saved_device, fitted = params.get("device", "auto"), decode_values(node["fitted"])
    if not is_auto(saved_device) and not is_available(torch.device(saved_device)):
        params["device"] = "auto"
    check_classes(fitted, len(node.get("members", ())))
    estimator = get_allowed_classes()[node["class"]](**params)
    # Includes the default of each parameter that is newer than the file.
    estimator._params_ = snapshot_params(estimator)
    for key in fitted.keys() & estimator._saved_attributes:
        setattr(estimator, key, fitted[key])
    if "wraps" in node:
        estimator.estimator_ = deserialize_estimator(node["wraps"], tensors, device)
        check_thresholds(fitted, estimator.estimator_.classes_)
    elif "members" in node:
        estimator.estimators_ = [
            deserialize_estimator(member, _select_tensors(tensors, f"{index}."), device)
            for index, member in enumerate(node["members"])
        ]
    else:
        device = device or resolve_device(params["device"])
        estimator._model_ = _build_model(decode_values(node["model"]), tensors, estimator, device)
    return estimator


def _get_model_fields(model: FittedModel) -> dict[str, Any]:
    return {
        "backbone": model.backbone,
        **_get_attributes(model.network.encoder, "n_views n_operations flip_weight"),
        "format": _get_attributes(model.format, _FORMAT_KEYS),
        "range": _get_attributes(model.format.range, _RANGE_KEYS),
        "head": _get_attributes(model.network.head, _HEAD_KEYS),
        "decision": _get_attributes(model.decision, _DECISION_KEYS[type(model.decision)]),
        "recipe": model.recipe,
        "history": [{k: v for k, v in row.items() if k != "batches"} for row in model.history],
    }


def _build_model(
    fields: dict[str, Any], tensors: Tensors, estimator: Any, device: torch.device
) -> FittedModel:
    backbone, classes = fields["backbone"], estimator.classes_
    check_model_fields(fields, len(classes))
    pixel_range = PixelRange(**_to_arguments(fields["range"], _RANGE_KEYS))
    format = InputFormat(range=pixel_range, **_to_arguments(fields["format"], _FORMAT_KEYS))
    decision_class = TagDecision if "thresholds" in fields["decision"] else Decision
    decision_arguments = _to_arguments(fields["decision"], _DECISION_KEYS[decision_class])

    def build_network() -> Network:
        encoder = backbone.build((format.shape[0], *format.size), None)
        encoder.set_views(fields["n_views"], fields["n_operations"], fields["flip_weight"])
        head = Head(encoder.n_features, len(classes), **_to_arguments(fields["head"], _HEAD_KEYS))
        return Network(encoder, head)

    weights = {k: v for k, v in tensors.items() if not k.startswith(_SCORER_PREFIX)}
    network = load_module(build_network, weights, rebuild=backbone.pretrained)
    build_scorer = partial(InDistributionScorer, network.head, network.encoder.part_sizes[0])
    scorer_weights = _select_tensors(tensors, _SCORER_PREFIX)
    return FittedModel(
        network,
        backbone,
        format,
        decision_class(classes, **decision_arguments),
        load_module(build_scorer, scorer_weights) if scorer_weights else build_scorer(),
        device,
        resolve_precision(estimator.precision, device, backbone.low_precision),
        fields["recipe"],
        [{**row, "batches": []} for row in fields["history"]],
    )


def _select_tensors(tensors: Tensors, prefix: str) -> Tensors:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _get_attributes(instance: Any, keys: str) -> dict[str, Any]:
    return {key: getattr(instance, _ATTRIBUTE_NAMES.get(key, key)) for key in keys.split()}


def _to_arguments(saved: dict[str, Any], keys: str) -> dict[str, Any]:
    return {_ATTRIBUTE_NAMES.get(key, key): saved[key] for key in keys.split()}


def encode_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: to_json(value, name) for name, value in values.items()}


def decode_values(values: dict[str, Any]) -> dict[str, Any]:
    return {name: from_json(value) for name, value in values.items()}
