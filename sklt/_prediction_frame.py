"""A fitted model's predictions as a data frame, computed in chunks of bounded memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ._cache import Cache
from ._images import ImageSource, list_paths
from ._model import Decision, FittedModel, TagDecision
from ._targets import check_groups
from ._utils.optional import import_optional
from ._utils.params import check_choice, check_number, to_host
from ._utils.progress import create_progress_bar

# A chunk lasts long enough to hide the start of its pipeline, and is one step of the progress bar.
_CPU_CHUNK_PIXELS, _ACCELERATOR_CHUNK_PIXELS = 2**23, 2**28
_MAX_CHUNK_SCORES, _MAX_CHUNK_ROWS = 2**21, 8192


def build_prediction_frame(
    model: FittedModel,
    read_source: Callable[[Any, dict[int, str] | None], ImageSource],
    X: Any,
    cache: Cache | None,
    verbose: Any,
    *,
    top_k: int,
    groups: Any,
    on_error: str,
) -> Any:
    """Return the result of `predict_frame`. `read_source` takes `X` and `as_source`'s `errors`."""
    pd = import_optional("pandas")
    check_number("top_k", top_k, 1, len(model.decision.classes), integer=True)
    is_reporting = check_choice("on_error", on_error, ("raise", "report")) == "report"
    errors: dict[int, str] = {}
    source = read_source(X, errors if is_reporting else None)
    group_ids = check_groups(groups, len(source))
    ids = np.arange(len(source)) if group_ids is None else group_ids
    chunks = _iter_group_sums(model, source, ids, errors, cache, verbose)
    frame = pd.concat(_summarize_groups(model.decision, sums, top_k) for sums in chunks)

    frame = frame.reset_index(drop=True)
    if is_reporting:
        # Nullable types keep integer and boolean labels as they are beside a missing one.
        labels = frame.filter(like="label").convert_dtypes()
        frame = frame.assign(**labels).where(frame["image_count"] > 0, axis=0)
        reasons = {
            ids[row]: reason if groups is None else f"{source.get_name(row)}: {reason}"
            for row, reason in sorted(errors.items(), reverse=True)
        }
        frame["error"] = pd.Series(reasons, dtype="str")
    image_counts = frame.pop("image_count")
    if groups is None:
        paths = list_paths(X) if source.kind == "files" else None
        frame.insert(0, "file", pd.Series(paths, frame.index, dtype="str"))
        return frame.set_axis(X.index) if hasattr(X, "iloc") else frame
    names = np.asarray(to_host(groups))[np.unique(ids, return_index=True)[1]]
    frame.insert(0, "group", names)
    frame.insert(1, "image_count", image_counts.fillna(0).astype(int))
    return frame.set_axis(names)


def _iter_group_sums(
    model: FittedModel,
    source: ImageSource,
    ids: np.ndarray,
    errors: dict[int, str],
    cache: Cache | None,
    verbose: Any,
) -> Iterator[np.ndarray]:
    """Yield each group's sums, over readable rows, of the scores, in-distribution score and 1."""
    pixel_budget = _CPU_CHUNK_PIXELS if model.device.type == "cpu" else _ACCELERATOR_CHUNK_PIXELS
    max_rows = min(_MAX_CHUNK_ROWS, _MAX_CHUNK_SCORES // len(model.decision.classes))
    step = max(1, min(max_rows, pixel_budget // math.prod(model.format.size)))
    order = np.argsort(ids, kind="stable")
    partial_sum: Any = 0
    with create_progress_bar(verbose, "Predicting", len(source), "image") as bar:
        for start in range(0, len(order), step):
            rows, end = order[start : start + step], start + step
            outputs = model.compute_scores_and_in_distribution(source.select_rows(rows), cache)
            values = np.column_stack([*outputs, np.ones(len(rows))])
            values[[row in errors for row in rows.tolist()]] = 0
            values[0] += partial_sum
            sums = np.add.reduceat(values, np.unique(ids[rows], return_index=True)[1])
            group_continues = end < len(order) and ids[order[end]] == ids[rows[-1]]
            sums, partial_sum = (sums[:-1], sums[-1]) if group_continues else (sums, 0)
            bar.update(len(rows))
            if len(sums):
                yield sums


def _summarize_groups(decision: Decision, sums: np.ndarray, top_k: int) -> Any:
    """Return a frame row for each row of `sums`."""
    means = torch.from_numpy(sums[:, :-1] / sums[:, -1:].clip(min=1))
    # Logits are affine in the scores, so this renormalises the mean log-probabilities.
    probabilities, in_distribution = decision.compute_probabilities(means[:, :-1]), means[:, -1]
    priorities, is_multilabel = probabilities.clone(), isinstance(decision, TagDecision)
    if not is_multilabel:
        # With thresholds, the predicted class need not be the most probable one.
        by_index = replace(decision, classes=np.arange(len(decision.classes)))
        predicted = torch.from_numpy(by_index.predict_labels(probabilities.numpy()))
        priorities[torch.arange(len(sums)), predicted] = 2
    columns: dict[str, Any] = {"image_count": sums[:, -1]}
    if (selected := decision.select_classes(probabilities, in_distribution)) is not None:
        sets = [decision.classes[mask].tolist() for mask in selected.numpy()]
        columns["tags" if is_multilabel else "prediction_set"] = sets
    for rank, indices in enumerate(priorities.topk(top_k).indices.T.numpy(), 1):
        suffix = f"_{rank}" if rank > 1 else ""
        columns["label" + suffix] = decision.classes[indices]
        columns["probability" + suffix] = probabilities.numpy()[np.arange(len(sums)), indices]
        columns.setdefault("familiarity", in_distribution.numpy())
    return import_optional("pandas").DataFrame(columns)
