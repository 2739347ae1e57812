"""Gram matrices and their Cholesky factors, in torch."""

import torch
from torch import Tensor

GRAM_CHUNK = 2048  # rows widened to float64 at once
JITTER = 1e-14  # times the trace, added to the diagonal: a Gram matrix is singular while L < d


def gram_matrix(x: Tensor) -> Tensor:
    """XᵀX of [..., L, d], in float64, since float32 would lose the small singular values."""
    gram = x.new_zeros((*x.shape[:-2], x.shape[-1], x.shape[-1]), dtype=torch.float64)
    for part in x.split(GRAM_CHUNK, -2):
        wide = part.double()
        gram += wide.mT @ wide  # `baddbmm_` may add row by row, with fifty times the rounding
    return gram


def gram_factor(gram: Tensor) -> Tensor:
    """C with CCᵀ = `gram`. Scaling to a unit diagonal keeps the jitter out of small columns.

    The rounding errors of a row that repeats all fall the same way, and in time outweigh the
    jitter. Cholesky then stops half way, so those matrices alone are tried again with more.
    """
    norms = gram.diagonal(dim1=-2, dim2=-1).sqrt()[..., None]
    inverse = torch.where(norms > 0, 1 / norms, 0)
    scaled = gram * inverse * inverse.mT
    diagonal, jitter = scaled.diagonal(dim1=-2, dim2=-1), JITTER * gram.shape[-1]
    diagonal += jitter
    while True:
        factor, failed = torch.linalg.cholesky_ex(scaled)
        if not failed.any():
            return norms * factor
        if jitter > 1:  # more than any rounding
            raise ValueError("the keys are too large: their Gram matrix overflows float64")
        diagonal += jitter * failed.bool()[..., None]
        jitter *= 2
