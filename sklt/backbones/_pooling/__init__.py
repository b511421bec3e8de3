"""Pooling of a timm model's tokens or feature maps into one feature vector."""

from typing import Any

from torch import nn

from ._anomaly import AnomalyPooling, supports_anomaly_pooling
from ._plain import Pooling, StagePooling, TokenPooling, has_class_token, is_plain_transformer

__all__ = [
    "POOLINGS",
    "AnomalyPooling",
    "Pooling",
    "add_pooling",
    "is_plain_transformer",
    "supports_anomaly_pooling",
]

POOLINGS = ("auto", "multilayer", "anomaly", "last", "max", "timm")


def add_pooling(model: Any, pooling: str) -> nn.Module:
    """Return the model as a map from images to features."""
    if pooling == "anomaly":
        return AnomalyPooling(model)
    if pooling != "timm" and has_class_token(model):
        return TokenPooling(model, pooling)
    return StagePooling(model) if pooling == "multilayer" else model
