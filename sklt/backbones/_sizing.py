"""The input size of a pretrained model, and the sizes at which it reads every pixel.

Each candidate is traced on the meta device, so no model family needs a rule of its own.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from .._images import Size
from ._pooling import is_plain_transformer
from ._spec import ModelSpec, create_meta_model, create_model, get_config
from ._tracing import FunctionHook

# The positional parameters that follow the input, in each sliding-window function.
_WINDOW_PARAMETERS: dict[Callable[..., Any], tuple[str, ...]] = {
    F.conv2d: ("weight", "bias", "stride", "padding", "dilation"),
    F.max_pool2d: ("kernel_size", "stride", "padding", "dilation"),
    F.avg_pool2d: ("kernel_size", "stride", "padding"),
}

# Small images are upscaled by at most this factor, unless they then have under the minimum area.
_MAX_UPSCALING = 2.2
# The least side of a square of the input's area, as a fraction of the model's native side.
_MIN_SIDE_FRACTION = 0.5
_MAX_ASPECT_RATIO = 8.0


def choose_input_size(image_size: Size, native_side: int, step: int) -> Size:
    """Return a size with the images' aspect ratio, in multiples of `step`.

    An image is upscaled only until its longer side reaches `native_side`.
    """
    # DINOv2 lists 518 px, but was trained at 224 and costs a sixth as much there.
    native_side = native_side if native_side <= 384 else 224
    scale = min(max(native_side / max(image_size), 1), _MAX_UPSCALING)
    side = scale * math.sqrt(math.prod(image_size))
    side = min(max(side, _MIN_SIDE_FRACTION * native_side), native_side)
    ratio = min(max(image_size[1] / image_size[0], 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
    lengths = (max(1, round(side * ratio**power / step)) for power in (-0.5, 0.5))
    shorter, longer = sorted(lengths)
    # Rounding both sides up would cost more than the native size.
    longer = min(longer, math.ceil(native_side / step) ** 2 // shorter)
    return (step * shorter, step * longer) if ratio >= 1 else (step * longer, step * shorter)


def get_patch_size(spec: ModelSpec) -> int | None:
    """Return the patch size of a plain ViT, and None for any other model."""
    from timm.layers import PatchEmbed

    model = create_meta_model(spec)
    if is_plain_transformer(model) and isinstance(model.patch_embed, PatchEmbed):
        return math.lcm(*model.patch_embed.patch_size)
    return None


@cache
def find_covered_size(spec: ModelSpec, size: Size) -> Size:
    """Return the nearest size at or above `size` that the model covers, or else its native one."""
    height, width = (_find_covered_side(spec, side, axis) for axis, side in enumerate(size))
    # Some models take only squares.
    candidates = [(height, width), (max(height, width),) * 2]
    native_size = get_config(spec).input_size[1:]
    return next((size for size in candidates if _is_covered(spec, size)), native_size)


def _find_covered_side(spec: ModelSpec, side: int, axis: int) -> int:
    native_side = get_config(spec).input_size[1 + axis]
    if _is_covered(spec, (side, side)):
        return side
    stem_stride = _get_stem_stride(spec)
    steps = [stem_stride * 2**power for power in range(8) if stem_stride * 2**power < native_side]
    # Networks with unpadded convolutions, such as Inception, cover a whole number of steps
    # from their native side, not from zero.
    candidates = {
        side + (origin - side) % step
        for step in (*steps, native_side)
        for origin in (0, native_side)
    }
    return next((n for n in sorted(candidates) if _is_covered(spec, (n, n))), native_side)


def _get_stem_stride(spec: ModelSpec) -> int:
    """Return the stride of the first convolution, or the patch size of a model that has none."""
    modules = list(create_meta_model(spec).modules())
    strides = [module.stride for module in modules if isinstance(module, torch.nn.Conv2d)]
    strides += [module.patch_size for module in modules if hasattr(module, "patch_size")]
    return _to_pair(strides[0])[0] if strides else 1


@cache
def _is_covered(spec: ModelSpec, size: Size) -> bool:
    """Return whether the model takes its pretrained weights at `size` and reads every pixel."""
    config = get_config(spec)
    try:
        with torch.device("meta"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model = create_model(spec, size if config.fixed_input_size else None).eval()
            with FunctionHook(_check_windows):
                model(torch.zeros(2, config.input_size[0], *size))
        if config.fixed_input_size:
            _check_weights_resize(spec, size, model)
    # timm rejects a size by an assertion, or by whichever operation fails first.
    except Exception:
        return False
    return True


def _check_weights_resize(spec: ModelSpec, size: Size, model: torch.nn.Module) -> None:
    """Raise unless timm can resample the weights whose shapes depend on `size`."""
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    weights = create_meta_model(spec).state_dict()
    resized = [key for key in weights if weights[key].shape != shapes.get(key)]
    if resized:
        # Resampling reads values, so those few tensors are real.
        weights.update({key: torch.zeros_like(weights[key], device="cpu") for key in resized})
        overlay = {"state_dict": weights}
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            create_model(spec, size, pretrained=True, pretrained_cfg_overlay=overlay, device="meta")


def _check_windows(function: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """Raise ValueError at a convolution or pooling whose last window ends before its input."""
    if function not in _WINDOW_PARAMETERS:
        return
    options = dict(zip(_WINDOW_PARAMETERS[function], args[1:])) | kwargs
    kernel = options["weight"].shape[2:] if "weight" in options else options["kernel_size"]
    settings = (
        kernel,
        options.get("stride") or options.get("kernel_size", 1),
        options.get("padding", 0),
        options.get("dilation", 1),
    )
    for input_side, output_side, kernel_side, stride, padding, dilation in zip(
        args[0].shape[-2:], output.shape[-2:], *map(_to_pair, settings)
    ):
        extent = dilation * (kernel_side - 1) + 1
        # A kernel under its stride subsamples by design, on a shortcut beside the main branch.
        if 1 < stride <= extent and (output_side - 1) * stride + extent - padding < input_side:
            raise ValueError(f"stride {stride} leaves a remainder of a side of {input_side}")


def _to_pair(value: Any) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)
