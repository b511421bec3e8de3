"""The identification of a timm architecture: a name in timm's registry, or a configuration."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from textwrap import shorten
from typing import Any, NamedTuple

import torch

from .._images import Size

#: What a saved model holds instead of a local path.
OMITTED_PATH = "<path not saved>"
HUB_PREFIX, DIRECTORY_PREFIX = "hf-hub:", "local-dir:"
# A configuration is untrusted data, so it may name no file, URL or device.
_CONFIG_KEYS = {"input_size", "min_input_size", "fixed_input_size", "mean", "std", "num_classes"}
_CONFIG_KEYS |= {"first_conv", "classifier"}
_IGNORED_ARGS = {"pretrained", "pretrained_cfg_overlay", "checkpoint_path", "device", "dtype"}


class ModelSpec(NamedTuple):
    """A model's name and, outside timm's registry, its configuration as JSON, which is hashable."""

    name: str
    config_json: str | None = None


def create_spec(name: str, config: dict[str, Any] | None) -> ModelSpec:
    from huggingface_hub import constants

    # Any request to the hub follows a spec, and its sockets overflow on a longer timeout.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**31 // 1000)
    if not isinstance(name, str):
        raise TypeError(f"name must be a timm model's name or an nn.Module, got {name!r:.60}.")
    if not name.startswith((HUB_PREFIX, DIRECTORY_PREFIX)):
        return ModelSpec(name)
    # A directory may change between fits, and is cheap to read.
    read = _read_config if name.startswith(HUB_PREFIX) else _read_config.__wrapped__
    config = config or read(name)
    allowed = {
        "model_name": _resolve_name(config["model_name"]),
        "pretrained_cfg": {k: v for k, v in config["pretrained_cfg"].items() if k in _CONFIG_KEYS},
        "model_args": {k: v for k, v in config["model_args"].items() if k not in _IGNORED_ARGS},
    }
    return ModelSpec(name, json.dumps(allowed))


@cache
def _read_config(name: str) -> dict[str, Any]:
    from timm.models import resolve_model_input_args

    with raise_os_error(f"Could not read a timm config.json from {name!r} ({{error}})."):
        config = resolve_model_input_args(name)
    return config | {"model_args": config.get("pretrained_model_args", {})}


def _resolve_name(name: str) -> str:
    """Return timm's current name for `name`, which may be deprecated."""
    import timm

    architecture, _, tag = name.partition(".")
    current_name = timm.models.get_deprecated_models().get(architecture, name)
    if not current_name or ":" in name or "/" in name or not timm.is_model(current_name):
        raise ValueError(
            f"Unknown timm model {name!r}. Use a name from timm.list_models(pretrained=True), "
            "'hf-hub:owner/name' or 'local-dir:path'; for a file, Pretrained(name, weights=path)."
        )
    return f"{current_name.partition('.')[0]}.{tag}" if tag else current_name


def get_config(spec: ModelSpec) -> Any:
    """Return timm's pretrained configuration of the model."""
    import timm

    if spec.config_json:
        items = json.loads(spec.config_json)["pretrained_cfg"].items()
        fields = {key: tuple(value) if type(value) is list else value for key, value in items}
        return timm.models.PretrainedCfg(**fields)
    try:
        return timm.models.get_pretrained_cfg(_resolve_name(spec.name), allow_unregistered=False)
    except RuntimeError as error:
        raise ValueError(f"Unknown timm weights {spec.name!r}: {error}") from error


def create_model(spec: ModelSpec, fixed_size: Size | None, **loading: Any) -> Any:
    import timm

    options = {"num_classes": 0, **({"img_size": fixed_size} if fixed_size else {}), **loading}
    if not spec.config_json:
        return timm.create_model(_resolve_name(spec.name), **options)
    config = json.loads(spec.config_json)
    options = config["model_args"] | options
    return timm.create_model(config["model_name"], pretrained_cfg=get_config(spec), **options)


@cache
def create_meta_model(spec: ModelSpec) -> Any:
    """Return the model at its native size, without memory for its weights. Do not modify it."""
    with torch.device("meta"):
        return create_model(spec, None)


@contextmanager
def raise_os_error(message: str) -> Iterator[None]:
    """Raise `message`, with the cause in place of "{error}", for any failure to load.

    The hub client, the file readers and each model family have exception types of their own.
    """
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise OSError(message.replace("{error}", shorten(str(error), 250))) from error
