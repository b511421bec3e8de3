"""A guard against row metadata that an imbalanced-learn `Pipeline` would misalign."""

import traceback
from typing import Any

_ROW_METADATA = ("groups", "sample_weight")


def check_no_row_metadata(sampler: Any) -> None:
    """Raise if `sampler` is running as a `Pipeline` step and a later step gets row metadata.

    The pipeline resamples only `X` and `y`. It does not pass a step's parameters to earlier
    steps, and the later step cannot detect a resampling that keeps the number of rows, so the
    pipeline's stack frame is the only source of this information.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") != "imblearn.pipeline":
            continue
        variables = frame.f_locals
        if variables.get("cloned_transformer") is not sampler:
            continue
        for step_name, _ in variables["self"].steps[variables["step_idx"] + 1 :]:
            _check_step_params(sampler, step_name, variables["routed_params"].get(step_name) or {})


def _check_step_params(sampler: Any, step_name: str, params_by_method: dict[str, Any]) -> None:
    for params in params_by_method.values():
        for name, value in params.items():
            if value is not None and name.rpartition("__")[2] in _ROW_METADATA:
                raise ValueError(
                    f"Pipeline resamples X and y but not {name}, which would be misaligned in "
                    f"step {step_name!r}. Remove the sampler step and pass sampler={sampler!r} "
                    "to the sklt estimator, or resample outside the pipeline and index "
                    f"{name} with the sampler's sample_indices_."
                )
