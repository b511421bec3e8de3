"""Migrations of saved models from earlier format versions to the current one."""

import json
from functools import partial
from typing import Any

import torch

from ..augment import RandomCrop, TailMix
from ._json import from_json
from ._schema import Tensors, decode_values, encode_values

FORMAT_VERSION = 5

type Node = dict[str, Any]


def migrate_description(description: str, version: int, tensors: Tensors) -> Node:
    """Parse a description of format `version` as one of `FORMAT_VERSION`, updating `tensors`."""
    # Each migration is applied to every JSON object of the description, innermost first.
    migrate_from_v2 = partial(_migrate_from_v2, tensors=tensors)
    migrations = (_migrate_from_v1, migrate_from_v2, _migrate_from_v3, _migrate_from_v4)
    for migration in migrations[version - 1 :]:
        description = json.dumps(json.loads(description, object_hook=migration))
    if version < 5:
        for name in [name for name in tensors if name.endswith("head.centre")]:
            tensors[name.replace("centre", "feature_scales")] = torch.ones_like(tensors[name])
    return json.loads(description)


def _set_params(node: Node, class_name: str, **params: Any) -> None:
    """Set parameters of `node` if it describes an instance of `sklt.<class_name>`."""
    if node.get("object") == f"sklt.{class_name}":
        node["params"]["dict"].extend(params.items())


def _migrate_from_v1(node: Node) -> Node:
    _set_params(node, "backbones.FastNet", experts=1)
    return node


def _migrate_from_v2(node: Node, tensors: Tensors) -> Node:
    _set_params(node, "backbones.FastNet", depth=1)
    _set_params(node, "LongTailImageClassifier", resize="stretch")
    if node.get("object") == "sklt.backbones.Pretrained":
        has_class_token = any("encoder.body.transformer." in name for name in tensors)
        _set_params(node, "backbones.Pretrained", pooling="auto" if has_class_token else "timm")
    if "members" in node:
        return {**node, "class": "sklt.BalancedEnsembleClassifier"}
    if "model" not in node:
        return node
    old = decode_values(node["model"])
    dtype = _infer_v2_dtype(old["format"])
    model = old | {
        "n_views": 2 if old["recipe"]["mirror"] else 1,
        "n_operations": 0,
        "format": {**old["format"], "resize": "stretch", "rounds": False, "dtype": dtype},
        "range": {**old["format"]["range"], "floor": None, "ceiling": None, "dim": 0, "pale": 0},
        "decision": {"prior": old["prior"], "temperature": old["temperature"]},
        "recipe": _resolve_v2_recipe(old["recipe"], old["format"]["size"], node["params"]),
    }
    node["params"]["resize"] = "stretch"
    return {**node, "class": "sklt.LongTailImageClassifier", "model": encode_values(model)}


def _migrate_from_v3(node: Node) -> Node:
    _set_params(node, "backbones.FastNet", expansion=1)
    _set_params(node, "backbones.FastNetLarge", expansion=1)
    if "model" in node:
        node["model"]["flip_weight"] = 1.0
    return node


def _migrate_from_v4(node: Node) -> Node:
    if "model" in node:
        node["model"]["format"]["dict"].append(["has_alpha", False])
        # "dim" and "pale" are bounds on the training images' maxima and minima.
        old = from_json(node["model"]["range"])
        whites = [w for w in (1, 255, 1023, 4095, 16383, 65535) if max(2 * w, 16) < old["dim"]]
        is_signed = old["pale"] < (old["low"] - old["high"]) / 10
        new = [["exceeded_white", float(max(whites, default=0))], ["is_signed", is_signed]]
        node["model"]["range"]["dict"] += new
        backbone = node["model"]["backbone"]
        _set_params(backbone, "backbones.Pretrained", patch_dropout=0.0)
        if dict(backbone["params"]["dict"]).get("pooling") == "auto":
            _set_params(backbone, "backbones.Pretrained", pooling="last")
    return node


def _infer_v2_dtype(format: Node) -> str:
    """Return the most likely dtype of the training pixels, which version 2 does not record."""
    if not format["range"]["integers"]:
        return "float32"
    if not format["deep"]:
        return "uint8"
    return "uint16" if format["range"]["low"] >= 0 and format["range"]["high"] < 2**16 else "int32"


def _resolve_v2_recipe(recipe: Node, size: tuple[int, int], params: Node) -> Node:
    """Return `recipe_`, whose "auto" values version 2 leaves unresolved."""
    loss, augment = from_json(params["loss"]), from_json(params["augment"])
    has_second_stage = params["rebalance"] is not None
    if loss == "auto":
        loss = "cross_entropy" if has_second_stage else "balanced_softmax"
    if augment == "auto":
        padding = round(recipe["shift"] * min(size))
        augment = [RandomCrop(padding)] if padding > 0 else []
        if recipe["mix"] > 0:
            augment.append(TailMix(recipe.get("mix_alpha", 1.0), recipe["mix"]))
    keys = "max_epochs batch_size optimizer lr momentum weight_decay schedule mirror smoothing"
    return {key: recipe[key] for key in keys.split()} | {
        "operations": 0.0,
        "tilt": 0.0 if has_second_stage else recipe.get("tail_boost", 0.0),
        "loss": loss,
        "augment": augment,
        "image_size": size,
        "resize": "stretch",
    }
