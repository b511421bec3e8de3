"""Cross-validation for the tools and meta-estimators: out-of-fold outputs, and intervals."""

from ._chunks import Outputs, ScoredRows, iterate_chunks, store_outputs
from ._comparison_metric import ComparisonMetric
from ._fitting import fit_rows, make_group_params
from ._out_of_fold import (
    CrossValidation,
    check_has_probabilities,
    check_single_label,
    concatenate_outputs,
    is_multilabel,
    resolve_seed,
)
from ._outputs import compute_outputs, estimate_prior, get_decision
from ._paired_tests import compute_interval_margins, is_significantly_better
from ._report import cross_val_report
from ._sharing import find_param, share_work
from ._splitter import TagKFold
