"""The list in `callbacks=` as nested parameters, under the names that skorch gives them."""

from collections import Counter
from typing import Any


def name_callbacks(callbacks: Any) -> list[tuple[str, Any]]:
    """Return `(name, callback)` pairs. The default name is the class's, numbered if repeated."""
    if not isinstance(callbacks, list | tuple):
        return []
    class_names = [getattr(item, "__name__", type(item).__name__) for item in callbacks]
    total_counts, seen_counts = Counter(class_names), Counter[str]()
    pairs = []
    for name, item in zip(class_names, callbacks):
        seen_counts[name] += 1
        if isinstance(item, list | tuple):
            pairs.append((item[0], item[1]))
        else:
            pairs.append((f"{name}_{seen_counts[name]}" if total_counts[name] > 1 else name, item))
    return pairs


def get_callback_params(callbacks: Any) -> dict[str, Any]:
    """Return the entries `callbacks__<name>` and `callbacks__<name>__<parameter>`."""
    params = {}
    for name, callback in name_callbacks(callbacks):
        params[f"callbacks__{name}"] = callback
        if hasattr(callback, "get_params") and not isinstance(callback, type):
            params |= {f"callbacks__{name}__{k}": v for k, v in callback.get_params().items()}
    return params


def set_callback_params(callbacks: Any, params: dict[str, Any]) -> Any:
    """Apply entries of the form that `get_callback_params` returns, and return the callbacks."""
    by_name = dict(name_callbacks(callbacks))
    # Sorted, so that a callback is replaced before its parameters are set.
    for key in sorted(params):
        name, _, parameter = key.removeprefix("callbacks__").partition("__")
        if name not in by_name or (parameter and by_name[name] is None):
            names = [name for name, callback in by_name.items() if callback is not None]
            raise ValueError(
                f"Cannot set {key}: callbacks has no callback named {name!r}. Its names are "
                f"{names}. Name a callback with a (name, callback) tuple."
            )
        if not parameter:
            by_name[name] = params[key]
        elif isinstance(by_name[name], type):
            prefix = f"callbacks__{name}__"
            nested = {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}
            by_name[name] = by_name[name](**nested)
        else:
            by_name[name].set_params(**{parameter: params[key]})
            continue
        callbacks = list(by_name.items())
    return callbacks


def close_summary_writers(callbacks: Any) -> None:
    """Close the writers of `TensorBoard` callbacks, so that they can be copied and pickled.

    An open writer holds a thread. A closed one opens a new event file at its next use.
    """
    for _, callback in name_callbacks(callbacks):
        # Imported late, since a program that only predicts never loads skorch.
        from skorch.callbacks import TensorBoard

        if isinstance(callback, TensorBoard):
            callback.writer.close()
