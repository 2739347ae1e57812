"""Any split of the watched heads among ranks joins to what one worker would have sent."""

import numpy as np
import pytest
import torch

from analyzers.heads import Heads
from pipelines.formats.latent import Latent
from pipelines.formats.snapshot import Layout, as_buffer
from serving.transport.ranks import RankMerger


def split(draw):
    """Some of eight heads, and each rank's part of them."""
    ranks = 2 ** int(draw.integers(4))
    watched = sorted(draw.choice(8, draw.integers(1, 9), replace=False).tolist())
    by_rank = ([head for head in watched if head * ranks // 8 == rank] for rank in range(ranks))
    return watched, [*filter(None, by_rank)]


@pytest.mark.parametrize("seed", range(30))
def test_grouped_queries(seed):
    watched, by_rank = split(draw := np.random.default_rng(seed))
    key_count = 2 ** int(draw.integers(4))
    queries, keys = torch.randn(5, 2, 8, 4).bfloat16(), torch.randn(5, 2, key_count, 4).bfloat16()

    def shipped(numbers):
        key_head_of = tuple(head * key_count // 8 for head in numbers)
        slopes = tuple(tuple(layer + head / 8 for head in numbers) for layer in range(2))
        heads = Heads((1, 2), tuple(numbers), key_head_of, 4, (1.0, 1.0), alibi_slopes=slopes)
        rows = torch.cat([queries[:, :, numbers], keys[:, :, list(heads.key_heads)]], 2)
        return Layout(model="m", dtype="bfloat16", heads=heads), as_buffer(rows)

    layouts, parts = zip(*map(shipped, by_rank), strict=True)
    merger = RankMerger(list(layouts))
    assert (merger.layout, merger.join(list(parts))) == shipped(watched)


@pytest.mark.parametrize("seed", range(30))
def test_latent_keys(seed):
    watched, by_rank = split(draw := np.random.default_rng(seed))
    rank, turning, plain = (int(size) for size in draw.integers((1, 0, 1), (20, 5, 7)))
    latent, dim = Latent(rank=rank, rotary_dim=turning), plain + turning
    queries, shared = torch.randn(5, 2, 8, dim), torch.randn(5, 2, latent.vectors(dim) * dim)
    matrices = torch.randn(8, 2, plain, rank)

    def shipped(numbers):
        heads = Heads((1, 2), tuple(numbers), tuple(numbers), dim, (1.0, 1.0))
        rows = torch.cat([queries[:, :, numbers], shared.unflatten(2, (-1, dim))], 2)
        layout = Layout(model="m", dtype="float32", heads=heads, latent=latent)
        return layout, matrices[numbers].numpy().tobytes(), as_buffer(rows)

    layouts, projections, parts = zip(*map(shipped, by_rank), strict=True)
    merger = RankMerger(list(layouts), projections)
    rows = merger.layout.expanded.tensor(merger.expand(merger.join(list(parts))))
    found_queries, keys = merger.layout.heads.split(rows)
    assert torch.equal(found_queries, queries[:, :, watched])
    for layer in range(2):
        own = shared[:, layer].double()
        for place, head in enumerate(watched):
            made = own[:, :rank] @ matrices[head, layer].double().T
            expected = torch.cat([made, own[:, rank : rank + turning]], 1)
            torch.testing.assert_close(keys[:, layer, place], expected.float())
    other = RankMerger(list(layouts), [bytes(len(each)) for each in projections])
    assert other.layout.latent.digest != merger.layout.latent.digest
