"""timm's models, with weights from the Hugging Face hub, a directory or a file."""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .._cache import compute_fingerprint
from .._images import Size
from .._utils.params import format_items
from ._saved import load_saved_model
from ._spec import (
    DIRECTORY_PREFIX,
    OMITTED_PATH,
    ModelSpec,
    create_meta_model,
    create_model,
    get_config,
    raise_os_error,
)

_FILENAME = "model.safetensors"


def load_model(
    spec: ModelSpec, fixed_size: Size | None, weights: str | os.PathLike[str] | None
) -> tuple[Any, str]:
    """Return the model and a hash of its weights, from the hub if `weights` is None."""
    if weights is None:
        # A directory has no one file whose digest would show a change.
        is_local = spec.name.startswith(DIRECTORY_PREFIX)
        load = _load_cached_model.__wrapped__ if is_local else _load_cached_model
        return load(spec, fixed_size, None, None)
    if weights == OMITTED_PATH:
        raise ValueError(
            f"This {spec.name!r} was fitted from a local weights file, and a saved model holds no "
            "path. To fit it again, set the backbone's weights to that file, as in "
            "set_params(backbone__weights=path), or to None for timm's own weights."
        )
    file = Path(weights).expanduser()
    # No file timestamp shows every change: st_ctime is the creation time on Windows.
    with file.open("rb") as stream:
        file_digest = hashlib.file_digest(stream, "sha256").digest()
    return _load_cached_model(spec, fixed_size, file, file_digest)


@lru_cache(maxsize=1)
def _load_cached_model(
    spec: ModelSpec, fixed_size: Size | None, file: Path | None, file_digest: bytes | None
) -> tuple[Any, str]:
    """Keep the latest model, since every candidate of a search would load it again."""
    if file:
        model = _load_from_file(spec, fixed_size, file)
    else:
        model = (_load_from_source if spec.config_json else _download_model)(spec, fixed_size)
    # timm keeps the source in the model, where a pickle would include it.
    for key in ("file", "state_dict"):
        model.pretrained_cfg.pop(key, None)
    return model, compute_fingerprint((spec, model.state_dict()))


def _load_from_source(spec: ModelSpec, fixed_size: Size | None) -> Any:
    """Load a model from the repository or the directory that its name gives."""
    import timm

    create = partial(timm.create_model, spec.name, num_classes=0, img_size=fixed_size)
    with raise_os_error(f"Could not load the weights of {spec.name!r} ({{error}})."):
        return _load_checked_model(create)


def _download_model(spec: ModelSpec, fixed_size: Size | None) -> Any:
    import huggingface_hub as hub

    config = get_config(spec)
    if not config.has_weights:
        raise ValueError(
            f"timm has no pretrained weights for {spec.name!r}. Choose a name from "
            "timm.list_models(pretrained=True), or pass Pretrained(name, weights=path)."
        )
    with raise_os_error(
        f"Could not download the weights of {spec.name!r} ({{error}}). To work offline, "
        f"copy {_describe_source(config)} and pass Pretrained({spec.name!r}, weights=path), "
        'or use backbone="fastnet", which needs no download.'
    ):
        overlay = {}
        # timm would ask the hub for a newer revision, even with the file in the cache.
        if config.hf_hub_id and not config.hf_hub_filename:
            cached_file = hub.try_to_load_from_cache(config.hf_hub_id, _FILENAME)
            if isinstance(cached_file, str):
                overlay = {"file": cached_file, "custom_load": False}
        return create_model(spec, fixed_size, pretrained=True, pretrained_cfg_overlay=overlay)


def _describe_source(config: Any) -> str:
    if config.hf_hub_id:
        return f"{config.hf_hub_filename or _FILENAME} from huggingface.co/{config.hf_hub_id}"
    return config.url or "a state_dict of this model"


def _load_from_file(spec: ModelSpec, fixed_size: Size | None, file: Path) -> Any:
    overlay: dict[str, Any] = {}
    if saved := load_saved_model(file):
        checkpoint = saved.network.encoder.state_dict()
        # timm resamples position embeddings from this size.
        overlay["input_size"] = (get_config(spec).input_size[0], *saved.format.size)
    else:
        checkpoint = _read_checkpoint(file)
    with raise_os_error(
        f"{file} does not hold weights for {spec.name!r} ({{error}}). Pass the name of the model "
        f"that it is for, or {_describe_source(get_config(spec))}."
    ):
        overlay["state_dict"] = _select_model_weights(spec, checkpoint)
        create = partial(create_model, spec, fixed_size, pretrained_cfg_overlay=overlay)
        return _load_checked_model(create)


def _read_checkpoint(file: Path) -> dict[str, torch.Tensor]:
    """Return the state_dict in a weights file or a training checkpoint. No pickled code runs."""
    from timm.models import load_state_dict

    with raise_os_error(
        f"{file} does not hold weights that can be read without running code ({{error}}). "
        "Save them with torch.save(model.state_dict(), path)."
    ):
        # timm unwraps the "state_dict" and "model" entries, and their moving averages.
        content = load_state_dict(str(file), weights_only=True)
        content = content.get("model_state_dict", content)
        weights = {key: value for key, value in content.items() if torch.is_tensor(value)}
        if not weights:
            raise ValueError(f"it has no tensors, only {format_items(list(content), 3)}")
    return weights


def _select_model_weights(
    spec: ModelSpec, weights: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Remove the attribute prefix, such as "model.", that a wrapping module adds to each key."""
    expected_keys = create_meta_model(spec).state_dict().keys()
    match_counts = Counter(
        key[:start]
        for key in weights
        for start in (0, *(index + 1 for index, character in enumerate(key) if character == "."))
        if key[start:] in expected_keys
    )
    prefixes = [prefix for prefix, count in match_counts.items() if 2 * count > len(expected_keys)]
    if len(prefixes) > 1:
        raise ValueError(f"several models, with prefixes {format_items(prefixes, 3)}; save one")
    # With no match, the keys are in another library's layout, which timm may convert.
    prefix = prefixes[0] if prefixes else ""
    return {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}


def _load_checked_model(create: Callable[..., Any]) -> Any:
    """Return `create(pretrained=True)`, or raise if its weights have missing or unexpected keys.

    The file's keys cannot be compared directly: timm first converts their layout, in a function
    that is private to each model family, and then only logs what did not fit.
    """
    reports: dict[nn.Module, Any] = {}
    hooked: set[nn.Module] = set()

    def register_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
        if parent not in hooked and threading.current_thread() is thread:
            hooked.add(parent)
            hooks.enter_context(parent.register_load_state_dict_post_hook(reports.__setitem__))

    thread = threading.current_thread()
    with ExitStack() as hooks, register_module_module_registration_hook(register_hook):
        model = create(pretrained=True)
    missing, unexpected = reports[model]
    if missing:
        raise ValueError(f"missing keys: {format_items(missing, 3)}")
    # A classifier of any name is ignored. More blocks mean a deeper model of the same family.
    parts = {name.partition(".")[0] for name, _ in model.named_parameters()} - {"head"}
    extra = [name for name in unexpected if name.partition(".")[0] in parts]
    if extra:
        raise ValueError(f"unexpected keys: {format_items(extra, 3)}")
    return model
