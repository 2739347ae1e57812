import math
from itertools import product

import pytest
import torch

from analyzers import heads as heads_module
from analyzers.heads import Heads

NO_SINK = torch.finfo(torch.float32).min
EXTRAS = {
    "soft_caps": (2.0, 0.0),
    "alibi_slopes": ((0.5, 0.25, 0.125, 0.0), (0.0, 0.1, 0.2, 0.3)),
    "sinks": ((0.0, 3.0, -2.0, 1.0), (NO_SINK,) * 4),
    "sliding_windows": (0, 3),
}


def plain_attention(heads, layer, head, query, keys):
    """One query, the last position, over the keys that it sees."""
    weights = []
    for position, key in enumerate(keys):
        logit = heads.scales[layer] * float(query.double() @ key.double())
        if heads.soft_caps and (cap := heads.soft_caps[layer]):
            logit = cap * math.tanh(logit / cap)
        if heads.alibi_slopes:
            logit -= heads.alibi_slopes[layer][head] * (len(keys) - 1 - position)
        window = heads.sliding_windows and heads.sliding_windows[layer]
        weights.append(0 if window and len(keys) - position > window else math.exp(logit))
    total = sum(weights) + (math.exp(heads.sinks[layer][head]) if heads.sinks else 0)
    return [weight / total for weight in weights]


@pytest.mark.parametrize("extras", [[], *([name] for name in EXTRAS), list(EXTRAS)], ids=str)
@pytest.mark.parametrize(
    "key_head_of", [(0, 1, 2, 3), (0, 0, 1, 1), (5, 5, 5, 5), (0, 3, 3, 3), (7, 2, 7, 4)], ids=str
)
def test_attention_is_what_the_model_computes(key_head_of, extras, monkeypatch):
    monkeypatch.setattr(heads_module, "KEY_CHUNK", 4)
    torch.manual_seed(0)
    options = {name: EXTRAS[name] for name in extras}
    heads = Heads((3, 9), (0, 1, 2, 3), key_head_of, 8, scales=(0.35, 1.0), **options)
    queries, every_key = torch.randn(2, 2, 4, 3, 8), torch.randn(2, 2, 8, 11, 8)
    positions = torch.tensor([[0, 4, 10], [2, 3, 7]])
    distances = positions[:, :, None] - torch.arange(11)

    logits = heads.logits(queries, every_key[:, :, list(heads.key_heads)], distances)

    expected = torch.zeros(2, 2, 4, 3, 11)
    for place in product(range(2), range(2), range(4), range(3)):
        batch, layer, head, query = place
        keys = every_key[batch, layer, key_head_of[head], : positions[batch, query] + 1]
        row = plain_attention(heads, layer, head, queries[place], keys)
        expected[place][: len(row)] = torch.tensor(row)
    torch.testing.assert_close(heads.attention(logits), expected, rtol=1e-4, atol=0)


def test_half_precision_rows_do_not_overflow_the_logits():
    heads = Heads((0,), (0,), (0,), 8, scales=(0.5,))
    rows = torch.full((1, 1, 1, 1, 8), 1024, dtype=torch.float16)
    assert heads.logits(rows, rows, torch.zeros(1, 1, 1)).item() == 4 * 1024**2
