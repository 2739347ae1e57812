"""Latent attention: a row has one latent key for all heads, and an analyzer makes theirs from it.

A head's key is its up-projection times the latent key, followed by a rotary part that all heads
share. In a row, those two follow the queries, padded with zeros to whole vectors.
"""

import torch
from pydantic import BaseModel
from torch import Tensor

from analyzers.heads import Heads


class Latent(BaseModel, frozen=True):
    rank: int  # the size of the latent key
    rotary_dim: int
    digest: str = ""  # of the up-projection, which is too large to travel with each snapshot

    def vectors(self, dim: int) -> int:
        return -(-(self.rank + self.rotary_dim) // dim)

    def expand(self, heads: Heads, rows: Tensor, up_projection: Tensor) -> Tensor:
        """To [n, *heads.row_shape]. `up_projection` is [heads, layers, dim - rotary_dim, rank]."""
        count, plain = len(heads.heads), heads.dim - self.rotary_dim
        expanded = rows.new_empty((len(rows), *heads.row_shape))
        queries, keys = heads.split(expanded)
        queries.copy_(rows[:, :, :count])
        shared = rows[:, :, count:].flatten(2)
        keys[..., plain:] = shared[:, :, None, self.rank : self.rank + self.rotary_dim]
        for layer, matrices in enumerate(up_projection.unbind(1)):
            latent = shared[:, layer, : self.rank].to(matrices.dtype)
            keys[:, layer, :, :plain] = torch.einsum("nr,hdr->nhd", latent, matrices)
        return expanded
