"""Linear heads in closed form, from the moments of L2-normalised features."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.utils import gen_batches

from .out_of_fold import CrossFittedHead, Moments

# The mean variance, times this, is added to every direction of the covariance.
_SHRINKAGE = 1.5
_RIDGE = 1.0


def solve_lda(moments: Moments, problem: CrossFittedHead) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the class means times the inverse shrunk within-class covariance, and no bias."""
    sums, class_weights = moments.class_sums, moments.class_weights[:, None]
    # A fold may lack a class.
    means = torch.where(class_weights > 1e-9, sums / class_weights, 0)
    scatter = moments.gram - means.T @ sums
    # The second term exceeds rounding, where no class varies at all.
    ridge = _SHRINKAGE * scatter.trace() / problem.n_features + 1e-6 * (1 + moments.gram.trace())
    scatter.diagonal().add_(ridge)
    weight = torch.cholesky_solve(means.T, torch.linalg.cholesky(scatter)).T
    weight /= (weight * means).sum(1, keepdim=True).clamp_min(1e-12).sqrt()
    # Rescale, so that each class's own logit is on average what its normalised mean would give.
    weight *= means.norm(dim=1).sum() / (weight * means).sum().clamp_min(1e-12)
    return weight.float(), torch.zeros(len(weight))


def solve_ridge(moments: Moments, problem: CrossFittedHead) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ridge regression of each tag's known labels on the features and a constant."""
    column = torch.cat([moments.feature_sum, moments.row_weights.sum()[None]])
    gram = torch.vstack([torch.column_stack([moments.gram, moments.feature_sum]), column])
    gram.diagonal().add_(_RIDGE)
    products = torch.column_stack([moments.class_sums, moments.class_weights])
    if problem.targets.unknown is None:
        solution = torch.linalg.solve(gram, products.T).T.float()
    else:
        excluded = sparse.diags_array(moments.row_weights.numpy()) @ problem.targets.unknown
        solution = _solve_without_cells(
            gram.numpy(), products.numpy(), problem.features.numpy(), excluded
        )
    return solution[:, :-1], solution[:, -1]


def _solve_without_cells(
    gram: np.ndarray, products: np.ndarray, features: np.ndarray, excluded: sparse.csr_array
) -> torch.Tensor:
    """Solve the normal equations, with the N×K `excluded` weights removed from each tag's `gram`.

    Conjugate gradients, preconditioned by the shared `gram`, avoid a D×D matrix for each tag.
    """

    def apply_gram(flat: np.ndarray) -> np.ndarray:
        coefficients = flat.reshape(products.shape)
        result = coefficients @ gram
        for rows in gen_batches(len(features), 1024):
            inputs = np.column_stack([features[rows], np.ones(rows.stop - rows.start)])
            result -= (inputs @ coefficients.T * excluded[rows].toarray()).T @ inputs
        return result.ravel()

    shape, inverse = (products.size, products.size), np.linalg.inv(gram)
    operator = LinearOperator(shape, apply_gram, dtype=float)
    preconditioner = LinearOperator(
        shape, lambda r: r.reshape(products.shape) @ inverse, dtype=float
    )
    solution = cg(operator, products.ravel(), rtol=1e-5, maxiter=100, M=preconditioner)[0]
    return torch.from_numpy(solution.reshape(products.shape)).float()
