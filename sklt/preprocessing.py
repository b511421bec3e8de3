"""Images as flat rows, for SMOTE, forests and any other classical estimator."""

from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ._cache import Cache
from ._images import (
    ImageLoader,
    ImageSource,
    Shape,
    Size,
    as_source,
    check_image_size,
    check_pixel_range,
    resolve_resize,
)
from ._model import Embedder
from ._targets import Labels
from ._utils.device import explain_out_of_memory, resolve_device, resolve_precision
from ._utils.estimators import atomic_fit
from ._utils.params import NamedParamsEstimator, is_auto, to_host
from ._utils.rows import factorize
from ._utils.seeds import fork_random_state_exclusively
from .backbones import Linear, as_backbone

__all__ = ["ImageEmbedder", "ImageFlattener"]


def _read_labels(y: Any, row_count: int) -> Labels | None:
    """Return `y` as classes, or None for any other target that a pipeline passes on."""
    values = np.asarray(to_host(y), dtype=object)
    if values.shape != (row_count,):
        return None
    # Unlike the values of a ragged multi-label target, their strings are hashable.
    codes = factorize(map(str, values))
    class_count = codes.max() + 1
    return Labels(np.arange(class_count), codes) if 1 < class_count <= row_count / 2 else None


class _ImageTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Reads `X` as the classifier does, and keeps the pixel range of `fit`."""

    image_size: Any
    resize: str
    pixel_range: Any
    image_shape: Any
    loader: Any
    memory: Any

    def _initialize_state(self, shape: Shape, size: Size | None) -> Size:
        """Set the subclass's fitted state, and return the size to read images at."""
        raise NotImplementedError

    def _get_default_resize(self) -> str:
        return "auto"

    def _read_source(self, X: Any, fitted: Any) -> ImageSource:
        cache = Cache.from_memory(self.memory)
        return as_source(
            X, self, image_shape=self.image_shape, loader=self.loader, cache=cache, fitted=fitted
        )

    def fit(self, X: Any, y: Any = None) -> Any:
        """Set the image size and the pixel range. `y` only decides `resize="auto"`."""
        with atomic_fit(self) as staged:
            limits, source = check_pixel_range(self.pixel_range), staged._read_source(X, None)
            if source.kind == "features":
                raise ValueError(
                    f"image_shape, such as (32, 32, 3), is required if X is 2-D; got "
                    f"{source.shape[0]} columns and image_shape=None."
                )
            size = staged._initialize_state(source.shape, check_image_size(self.image_size))
            resize = staged._get_default_resize() if is_auto(self.resize) else self.resize
            resize = resolve_resize(resize, source, _read_labels(y, len(source)))
            staged.format_ = ImageLoader.from_training_source(
                source, size, Cache.from_memory(self.memory), resize=resize, pixel_range=limits
            ).format
        return self

    def _create_loader(self, X: Any, cache: Cache | None) -> ImageLoader:
        check_is_fitted(self)
        return ImageLoader(self._read_source(X, self.format_), self.format_, cache)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class ImageFlattener(_ImageTransformer):
    """Turn images into rows of floats in 0–1, in height, width, channel order.

    Parameters
    ----------
    image_size : int, (int, int) or "auto", default="auto"
        "auto" shrinks images of more than 64×64 pixels to that area, keeping their shape.
    resize : {"auto", "stretch", "pad"}, default="auto"
        How images are resized, as in `LongTailImageClassifier`.
    pixel_range : (float, float) or "auto", default="auto"
        The pixel values that map to 0 and 1. "auto" estimates them in `fit`.
    image_shape : tuple or None, default=None
        The shape of one image, for flat rows.
    loader : callable or None, default=None
        A function from a path to an array, for files that Pillow cannot read.
    memory : path, joblib.Memory or None, default=None
        A cache of decoded images.

    Attributes
    ----------
    image_shape_ : (int, int, int)
        The height, width and channels of a row: the `image_shape` of a later step.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.preprocessing import ImageFlattener
    >>> ImageFlattener().fit_transform(np.zeros((5, 8, 8, 3), dtype=np.uint8)).shape
    (5, 192)
    """

    def __init__(
        self,
        image_size: Any = "auto",
        *,
        resize: str = "auto",
        pixel_range: Any = "auto",
        image_shape: Any = None,
        loader: Any = None,
        memory: Any = None,
    ) -> None:
        self.image_size = image_size
        self.resize = resize
        self.pixel_range = pixel_range
        self.image_shape = image_shape
        self.loader = loader
        self.memory = memory

    def _initialize_state(self, shape: Shape, size: Size | None) -> Size:
        size = size or Linear().input_size(shape)
        self.image_shape_ = (*size, shape[0])
        self._n_features_out = int(np.prod(self.image_shape_))
        return size

    def transform(self, X: Any) -> np.ndarray:
        """Return one row for each image."""
        loader = self._create_loader(X, Cache.from_memory(self.memory))
        rows = loader.read_flat_rows()
        # Resizing overshoots at edges, and some estimators reject negative values.
        return rows if loader.source.shape == loader.shape else rows.clip(0, 1, out=rows)


class ImageEmbedder(_ImageTransformer, NamedParamsEstimator):
    """Turn images into the features of a frozen, pretrained network.

    Parameters
    ----------
    backbone : str or Pretrained, default="pretrained"
        "pretrained", "timm/<name>" or a `Pretrained`.
    image_size : int, (int, int) or "auto", default="auto"
        The network's input size.
    resize : {"auto", "stretch", "pad"}, default="auto"
        How images are resized, as in `LongTailImageClassifier`.
    pixel_range : (float, float) or "auto", default="auto"
        The pixel values that map to 0 and 1. "auto" estimates them in `fit`.
    image_shape : tuple or None, default=None
        The shape of one image, for flat rows.
    loader : callable or None, default=None
        A function from a path to an array, for files that Pillow cannot read.
    memory : path, joblib.Memory or None, default=None
        A cache of features, shared with any classifier that has the same `memory`.
    device : str or torch.device, default="auto"
        "auto" is CUDA, then MPS, then the CPU.
    precision : {"auto", "float32", "bfloat16"}, default="auto"
        "auto" is bfloat16 where the hardware has it.
    verbose : bool or "auto", default="auto"
        "auto" shows progress on long work, in a terminal or notebook.

    Examples
    --------
    >>> from sklt.preprocessing import ImageEmbedder
    >>> from sklearn.linear_model import LogisticRegression
    >>> from sklearn.pipeline import make_pipeline
    >>> model = make_pipeline(ImageEmbedder(), LogisticRegression(class_weight="balanced"))
    >>> list(model.named_steps)  # The first `fit` downloads the weights.
    ['imageembedder', 'logisticregression']
    """

    def __init__(
        self,
        backbone: Any = "pretrained",
        *,
        image_size: Any = "auto",
        resize: str = "auto",
        pixel_range: Any = "auto",
        image_shape: Any = None,
        loader: Any = None,
        memory: Any = None,
        device: Any = "auto",
        precision: str = "auto",
        verbose: bool | str = "auto",
    ) -> None:
        self.backbone = backbone
        self.image_size = image_size
        self.resize = resize
        self.pixel_range = pixel_range
        self.image_shape = image_shape
        self.loader = loader
        self.memory = memory
        self.device = device
        self.precision = precision
        self.verbose = verbose

    def _get_default_resize(self) -> str:
        return as_backbone(self.backbone).default_resize

    def _initialize_state(self, shape: Shape, size: Size | None) -> Size:
        backbone = as_backbone(self.backbone)
        if not backbone.frozen:
            raise ValueError(
                f"ImageEmbedder requires a frozen, pretrained backbone, got {self.backbone!r}. "
                "For features that are trained, use LongTailImageClassifier.embed."
            )
        size = backbone.resolve_size(size or backbone.input_size(shape))
        with fork_random_state_exclusively(0):
            self.encoder_ = backbone.build((shape[0], *size), lambda: torch.empty(0))
        self._n_features_out = self.encoder_.n_features
        return size

    def transform(self, X: Any) -> np.ndarray:
        """Return one row of features for each image."""
        loader, device = self._create_loader(X, None), resolve_device(self.device)
        precision = resolve_precision(self.precision, device)
        cache = Cache.from_memory(self.memory)
        try:
            with explain_out_of_memory():
                encoder = self.encoder_.to(device)
                return Embedder(encoder, device, precision, cache, self.verbose)(loader)
        finally:
            # Kept on the CPU, so that a pickle opens on any machine.
            self.encoder_.cpu()
