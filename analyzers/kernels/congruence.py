"""From a history's Gram matrices to Cᵀ(QᵀQ)C, with CCᵀ = KᵀK. Its eigenvalues are the σ² of QKᵀ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from analyzers.heads import Heads, constant
from analyzers.kernels import cuda
from analyzers.kernels.absorb import unpack
from analyzers.kernels.gram import JITTER, gram_factor
from analyzers.kernels.ragged import addresses

TILE = 16
MAX_SIZE = 128  # a larger product does not fit its threads' registers


def congruent(heads: Heads, grams: Sequence[Tensor]) -> Tensor:
    """Each sequence's `Sums.grams` gives [batch, layers, heads, dim, dim].

    On a GPU, what lies below the diagonal may be left unwritten.
    """
    fused = grams[0].is_cuda and heads.dim <= MAX_SIZE
    return (congruent_fused if fused else congruent_torch)(heads, grams)


def congruent_torch(heads: Heads, grams: Sequence[Tensor]) -> Tensor:
    query_grams, key_grams = heads.split(unpack(torch.stack([*grams]), heads.dim), 2)
    factors = gram_factor(key_grams)[:, :, heads.key_index]
    return factors.mT @ query_grams @ factors


def congruent_fused(heads: Heads, grams: Sequence[Tensor]) -> Tensor:
    table, (layers, _, dim), batch = addresses(grams), heads.row_shape, len(grams)
    queries, keys, size = len(heads.heads), len(heads.key_heads), dim + -dim % TILE
    factors = grams[0].new_empty((batch, layers, keys, size, size))
    products = grams[0].new_empty((batch, layers, queries, dim, dim))
    key_index = constant(tuple(heads.key_index), table.device)
    module = cuda.module("congruence.cu", table.device, D=dim)
    module.run("factor", (keys, layers, batch), 256, table, factors, queries, JITTER * dim)
    module.run("multiply", (queries, layers, batch), 128, table, factors, key_index, products, keys)
    return products
