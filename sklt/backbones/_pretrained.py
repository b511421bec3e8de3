"""Pretrained networks from timm."""

import copy
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import clone
from torch import nn

from .._cache import compute_fingerprint
from .._images import Shape, Size
from .._model import Encoder
from .._utils.params import check_choice, check_number, is_auto
from ._base import Backbone, Sample
from ._lora import add_adapters, merge_adapters
from ._patch_dropout import PatchDropoutEncoder
from ._pooling import (
    POOLINGS,
    AnomalyPooling,
    add_pooling,
    is_plain_transformer,
    supports_anomaly_pooling,
)
from ._recipe import Recipe, create_probe_recipe
from ._saved import load_saved_model
from ._sizing import choose_input_size, find_covered_size, get_patch_size
from ._spec import ModelSpec, create_meta_model, create_model, create_spec, get_config
from ._tracing import ModelSummary, supports_multilayer_pooling, trace_model
from ._tuning import create_finetuning_recipe, use_plain_attention
from ._weights import load_model

DEFAULT_MODEL = "vit_small_patch14_dinov2.lvd142m"
_LORA_RANK = 8
_MULTILAYER_POOLINGS = ("multilayer", "anomaly")
_PATCH_DROPOUT = 0.65
# With fewer, the mean patch in training is too unlike the one in prediction.
_MIN_KEPT_PATCHES = 32


class Pretrained(Backbone):
    """A timm model with its pretrained weights and its own normalisation.

    Parameters
    ----------
    name : str or nn.Module, default="vit_small_patch14_dinov2.lvd142m"
        The model's name in timm, "hf-hub:owner/name" or "local-dir:path". A module of your own
        is a frozen encoder, to which only `mean` and `std` apply.
    finetune : {"none", "auto", "lora", "last", "full"}, default="none"
        "none" trains only the head, on features that are computed once. "lora" also
        trains a low-rank update of each linear layer, and merges it at the end. "last"
        trains the last block and the layers after it, and "full" the whole network.
        "auto" becomes "none", "lora" or "full": whichever suits the training images.
    weights : path or None, default=None
        A local file of the model's weights, instead of the download: a state_dict, or a
        timm, Lightning or `model_state_dict` checkpoint. It must hold every layer of this
        model, apart from the classifier. It may also be a saved sklt model, whose encoder is
        reused with its architecture, image size and resizing. Saving omits the path.
    pooling : {"auto", "multilayer", "anomaly", "last", "max", "timm"}, default="auto"
        "multilayer" concatenates the class token and the mean patch at all, three quarters,
        half and a quarter of the depth; without a class token, the pooled output and the means
        of the earlier stages. If timm gives no intermediate layers, it becomes "last": the last
        block's class token and mean patch. "anomaly", for a ViT, adds to "multilayer" a mean at
        each depth that is weighted towards patches that are unusual in the training set, such
        as defects; the first quarter of the blocks then stays frozen. "max" adds to "last" the
        maximum over the patches, which shows small objects. "timm" is the model's own pooled
        output, as are "last" and "max" without a class token. "auto" is the pooling of a saved
        model in `weights`, "max" for a tagger, "anomaly" if `finetune="auto"` finds it better
        on held-out images, and otherwise "multilayer".
    patch_dropout : float or "auto", default="auto"
        In fine-tuning, the fraction of each image's patches that is dropped at random, which
        saves about that fraction of the time. With `pooling="anomaly"`, the most unusual patches
        are always kept. Prediction uses every patch. It needs global attention, as in ViT, DINO
        and EVA. "auto" is 0.65 for those, or less so that 32 patches remain, and 0 for other
        models or with `pooling="max"`.
    mean, std : sequence of float or None, default=None
        The normalisation of pixels in 0–1, with one value for each channel. None is the
        model's own, or for a module that is not from timm, ImageNet's.
    config : dict or None, default=None
        The architecture and inputs from config.json, for "hf-hub:" and "local-dir:". None reads
        that file. A fitted backbone holds it, so that a saved model opens offline.

    References
    ----------
    M. Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision",
    Transactions on Machine Learning Research, 2024.

    E. J. Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", ICLR 2022.

    Y. Liu et al., "PatchDropout: Economizing Vision Transformers Using Patch Dropout", WACV 2023.

    Examples
    --------
    >>> from sklt.backbones import Pretrained
    >>> Pretrained("convnext_tiny.fb_in22k", finetune="auto").input_size((3, 600, 800))
    (192, 256)
    """

    low_precision = supports_cuda_graphs = True
    head_gain = 18.0
    pretrained = True

    def __init__(
        self,
        name: str | nn.Module = DEFAULT_MODEL,
        finetune: str = "none",
        weights: str | os.PathLike[str] | None = None,
        pooling: str = "auto",
        patch_dropout: float | str = "auto",
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.finetune = finetune
        self.weights = weights
        self.pooling = pooling
        self.patch_dropout = patch_dropout
        self.mean = mean
        self.std = std
        self.config = config

    @property
    def frozen(self) -> bool:  # type: ignore[override]
        return self.finetune == "none"

    @property
    def default_resize(self) -> str:  # type: ignore[override]
        saved = load_saved_model(self.weights)
        return saved.format.resize if saved else "auto"

    def _get_inherited_params(self) -> dict[str, Any]:
        """Return the parameters that a saved model in `weights` gives, unless the user does."""
        params = {key: getattr(self, key) for key in ("name", "config", "pooling", "mean", "std")}
        if not (saved := load_saved_model(self.weights)):
            return params
        if self.name not in (DEFAULT_MODEL, saved.backbone.name):
            raise ValueError(
                f"weights={str(self.weights)!r} holds a {saved.backbone.name!r}, but "
                f"name={self.name!r}. Omit name."
            )
        unset = [k for k, v in params.items() if k == "name" or v is None or is_auto(v)]
        return params | {key: getattr(saved.backbone, key) for key in unset}

    def _get_spec(self) -> ModelSpec:
        params = self._get_inherited_params()
        return create_spec(params["name"], params["config"])

    def _get_config(self) -> Any:
        check_choice("finetune", self.finetune, ("none", "auto", "lora", "last", "full"))
        check_choice("pooling", self.pooling, POOLINGS)
        if self.pooling == "anomaly" and not self._supports_anomaly_pooling():
            raise ValueError(
                f"pooling='anomaly' needs a ViT with a class token, which {self.name!r} is not. "
                "Use pooling='multilayer'."
            )
        return get_config(self._get_spec())

    def has_pooling_choice(self) -> bool:
        """Return whether `pooling` is still "auto", and may become "anomaly"."""
        return is_auto(self._get_inherited_params()["pooling"]) and self._supports_anomaly_pooling()

    def _supports_anomaly_pooling(self) -> bool:
        return supports_anomaly_pooling(create_meta_model(self._get_spec()))

    def _resolve_pooling(self) -> str:
        if (pooling := self._get_inherited_params()["pooling"]) not in ("auto", "multilayer"):
            return pooling
        return "multilayer" if supports_multilayer_pooling(self._get_spec()) else "last"

    def _get_summary(self) -> ModelSummary:
        return trace_model(self._get_spec(), self._resolve_pooling())

    def _resolve_patch_dropout(self, shape: Shape) -> float:
        is_supported = is_plain_transformer(create_meta_model(self._get_spec()))
        if is_auto(self.patch_dropout):
            # The maximum over a subset of the patches is biased, and misses small objects.
            if not is_supported or self._resolve_pooling() == "max":
                return 0.0
            n_patches = math.prod(shape[1:]) / (get_patch_size(self._get_spec()) or 16) ** 2
            return min(_PATCH_DROPOUT, max(0.0, 1 - _MIN_KEPT_PATCHES / n_patches))
        if check_number("patch_dropout", self.patch_dropout, 0, 1, below=True) and not is_supported:
            raise ValueError(
                f"patch_dropout={self.patch_dropout} needs a transformer with global attention, "
                f"which {self.name!r} is not. Use patch_dropout=0."
            )
        return float(self.patch_dropout)

    def settled(self, shape: Shape) -> Self:
        self._get_config()
        params = self._get_inherited_params() | {
            "config": json.loads(self._get_spec().config_json or "null"),
            "pooling": self._resolve_pooling(),
            "patch_dropout": self._resolve_patch_dropout(shape),
        }
        return clone(self).set_params(**params)

    def input_size(self, shape: Shape) -> Size:
        """Return the input size for images of `shape`, with their aspect ratio."""
        if saved := load_saved_model(self.weights):
            return saved.format.size
        config, patch_size = self._get_config(), get_patch_size(self._get_spec())
        if config.fixed_input_size and not patch_size:
            return self.resolve_size(config.input_size[1:])
        size = choose_input_size(shape[1:], config.input_size[1], patch_size or 16)
        return self.resolve_size(size)

    def resolve_size(self, size: Size) -> Size:
        """Return the nearest size, at or above `size`, of which the network reads every pixel.

        A model whose weights fit only one size, such as an MLP-Mixer, always gets that size.
        """
        _, min_height, min_width = self._get_config().min_input_size or (1, 1, 1)
        height, width = max(int(size[0]), min_height), max(int(size[1]), min_width)
        # A plain ViT takes any whole number of patches, which saves half a second of tracing.
        if patch_size := get_patch_size(self._get_spec()):
            return height + -height % patch_size, width + -width % patch_size
        return find_covered_size(self._get_spec(), (height, width))

    def build(self, shape: Shape, sample: Sample) -> Encoder:
        config, params = self._get_config(), self._get_inherited_params()
        n_channels = config.input_size[0]
        if shape[0] not in (1, n_channels):
            raise ValueError(
                f"{params['name']!r} takes {' or '.join(map(str, sorted({1, n_channels})))} "
                f"channels, but the images have {shape[0]}. Use backbone='fastnet'."
            )
        # Grey images become equal channels by broadcasting against the mean.
        mean, std = create_normalization(params["mean"], params["std"], vars(config), n_channels)
        if self.finetune == "lora" and not self.takes_adapters():
            raise ValueError(
                f"finetune='lora' tunes linear layers, but {self.name!r} is mostly "
                "convolutions. Use finetune='full' or 'auto'."
            )
        pooling, part_sizes = self._resolve_pooling(), self._get_summary().part_sizes
        if sample is None:
            model, identity = create_model(self._get_spec(), self._get_fixed_size(shape[1:])), None
        else:
            model, weights_hash = copy.deepcopy(self.fetch(shape[1:]))
            identity = compute_fingerprint((weights_hash, pooling, mean, std))
        body = add_pooling(model, pooling)
        args = (body, mean, std, sum(part_sizes))
        if (probability := self._resolve_patch_dropout(shape)) and not self.frozen:
            encoder: Encoder = PatchDropoutEncoder(*args, probability=probability)
        else:
            encoder = Encoder(*args)
        encoder.fixed_statistics, encoder.identity = True, identity
        if pooling in _MULTILAYER_POOLINGS:
            encoder.part_sizes = part_sizes
        if isinstance(body, AnomalyPooling):
            encoder.part_weights = body.part_weights
            if sample is not None:
                encoder.identity = self._fit_patch_statistics(encoder, sample)
        return encoder.requires_grad_(False)

    def _fit_patch_statistics(self, encoder: Any, sample: Callable[[], torch.Tensor]) -> str:
        """Fit the encoder's `AnomalyPooling`, and return the encoder's new identity."""
        saved = load_saved_model(self.weights)
        if saved and saved.backbone.pooling == "anomaly":
            statistics = saved.network.encoder.body.whitening.state_dict()
            encoder.body.whitening.load_state_dict(statistics)
            return compute_fingerprint((encoder.identity, statistics))
        if not len(images := sample()):
            raise ValueError(
                "pooling='anomaly' is fitted with a classifier. Use pooling='multilayer', or pass "
                "a saved model that has pooling='anomaly' as weights."
            )
        identity = compute_fingerprint((encoder.identity, images))
        encoder.body.eval().fit((images - encoder.mean) / encoder.std, identity)
        return identity

    def fetch(self, size: Size) -> tuple[Any, str]:
        """Return the timm model and a hash of its weights, or raise OSError. Do not alter it."""
        return load_model(self._get_spec(), self._get_fixed_size(size), self.weights)

    def _get_fixed_size(self, size: Size) -> Size | None:
        return size if self._get_config().fixed_input_size else None

    def takes_adapters(self) -> bool:
        """Return whether linear layers, which `finetune="lora"` tunes, hold most weights."""
        return self._get_summary().linear_fraction > 0.5

    def unfreeze(self, encoder: Encoder) -> None:
        body = encoder.body
        layers = body.get_tunable_layers() if isinstance(body, AnomalyPooling) else body
        if self.finetune == "full":
            layers.requires_grad_(True)
        elif self.finetune == "last":
            for name in self._get_summary().last_parameters:
                body.get_parameter(name).requires_grad_(True)
        elif self.finetune == "lora":
            add_adapters(layers, _LORA_RANK)
        if not self.frozen:
            encoder.identity = None
            use_plain_attention(encoder, True)

    def finish(self, encoder: Encoder) -> None:
        merge_adapters(encoder.body)
        use_plain_attention(encoder, False)

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        return self.recipe_at((224, 224), n_rows, given)

    def recipe_at(self, size: Size, n_rows: int, given: dict[str, Any]) -> Recipe:
        # Adam's step grows with the number of features, and wide ones are quickly memorised.
        head_factor = 1 / 4 if self._resolve_pooling() in _MULTILAYER_POOLINGS else 1
        if self.frozen:
            recipe = create_probe_recipe(n_rows, given)
            return replace(recipe, lr=head_factor * recipe.lr)
        is_transformer = self._get_summary().is_transformer
        kept_fraction = 1 - self._resolve_patch_dropout((3, *size))
        recipe = create_finetuning_recipe(
            self.finetune, is_transformer, size, kept_fraction, n_rows, given
        )
        return replace(recipe, head=replace(recipe.head, lr=head_factor * recipe.head.lr))


def create_normalization(
    mean: Any, std: Any, config: dict[str, Any], n_channels: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `mean` and `std` as tensors, or those of `config` if both are None."""
    if mean is None and std is None:
        mean, std = (np.resize(config[key], n_channels) for key in ("mean", "std"))
    if not np.shape(mean) == np.shape(std) == (n_channels,):
        raise ValueError(f"mean and std need {n_channels} values each, got {mean=}, {std=}.")
    return (
        torch.tensor([float(check_number("mean", value)) for value in mean]),
        torch.tensor([float(check_number("std", value, 0, above=True)) for value in std]),
    )
