"""A reference for reports, from transformers and float64 numpy. It imports nothing of Headwatch.

Two float32 implementations of a model agree only up to rounding, which can flip a hash bit or a
place in the top k. So each expected number is an interval: every value that it can take when each
query and key moves by ROUNDING of its norm. Away from a tie the interval is about that narrow.
"""

import math
from contextlib import contextmanager
from functools import cached_property
from itertools import combinations

import numpy as np
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.models.gpt_oss.modeling_gpt_oss import (
    eager_attention_forward as attend_with_sinks,
)

ROUNDING = 1e-5
TF32_ROUNDING = 2**-9  # of a product of two numbers cut to ten bits
# As docs/signals.md states them.
SAMPLED_QUERIES, TOP_K = 8, 10
TABLES, BITS, HYPERPLANE_SEED = 150, 8, 0


class Oracle:
    """A causal language model in float32 on the CPU."""

    def __init__(self, model_name_or_path):
        self.name = str(model_name_or_path)
        self._seen = None
        self._biases = ()
        self.reach = {}  # by layer, how many keys the last query of the last `qk` has seen
        self.sinks = {}
        implementation = f"oracle_{id(self)}"
        AttentionInterface.register(implementation, self._attend)
        AttentionMaskInterface.register(implementation, sdpa_mask)
        self.model = AutoModelForCausalLM.from_pretrained(
            self.name, dtype=torch.float32, attn_implementation=implementation
        ).eval()
        self.model.generation_config = GenerationConfig()  # greedy, and no end-of-text token

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.name)

    def _attend(self, module, query, key, value, mask, **options):
        if self._seen is not None:
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            self._seen[module.layer_idx] = (
                _as_saved(module, query[0]),
                _as_saved(module, key[0]),
                scale,
            )
        if biases := [bias for bias in self._biases if bias[0] == module.layer_idx]:
            length = key.shape[2]
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            for _, position, amount, first_row in biases:
                mask[..., max(first_row, position) :, position : position + 1] = amount
        if self._seen is not None:
            self._masks[module.layer_idx] = mask[0, 0] if biases else None
            plain = biases or mask is None
            self.reach[module.layer_idx] = key.shape[2] if plain else int(mask[0, 0, -1].sum())
            self.sinks[module.layer_idx] = options.get("s_aux")
        if options.get("s_aux") is not None:  # sinks, which SDPA would ignore
            causal = torch.ones(key.shape[2], key.shape[2], dtype=bool).tril()[-query.shape[2] :]
            added = torch.where(causal if mask is None else mask, 0, -torch.inf)
            return attend_with_sinks(module, query, key, value, added, **options)
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    @torch.no_grad()
    def qk(self, token_ids, layers):
        """{layer: (q [heads, L, d], k [key heads, L, d], scale)}, after the rotary embedding."""
        self._seen, self._masks = {}, {}
        try:
            self.model.base_model(torch.tensor([list(token_ids)]), use_cache=False)
            return {layer: self._seen[layer] for layer in layers}
        finally:
            self._seen = None

    def sink(self, layer, head):
        """The logit of a key that is not there, in the last `qk`."""
        return -np.inf if self.sinks[layer] is None else float(self.sinks[layer][head])

    def mask(self, layer):
        """The additive one of the last `qk`, if that layer was biased."""
        return self._masks[layer]

    @contextmanager
    def biased(self, biases):
        """Each is (layer, position, value, the first row that it holds for). Not for `greedy`."""
        self._biases = biases
        try:
            yield
        finally:
            self._biases = ()

    @torch.no_grad()
    def logprobs(self, prompt_ids, output_ids):
        """[steps, vocabulary], at each place of the output."""
        ids = torch.tensor([[*prompt_ids, *output_ids[:-1]]])
        return self.model(ids, use_cache=False).logits[0, len(prompt_ids) - 1 :].log_softmax(-1)

    @torch.no_grad()
    def greedy(self, prompt_ids, n):
        """The next `n` token ids. An end-of-text token does not stop it."""
        prompt = torch.tensor([list(prompt_ids)])
        ids = self.model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=n)
        return ids[0, prompt.shape[1] :].tolist()


def _as_saved(module, vectors):
    """With latent attention, transformers reorders the dimensions that turn. This undoes that."""
    if not getattr(module.config, "rope_interleave", False):
        return vectors.clone()
    plain, turning = vectors.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    return torch.cat([plain, turning.unflatten(-1, (2, -1)).mT.flatten(-2)], -1)


def exact_singular_values(q, k, rank):
    """Of QKᵀ in float64, as an array of [..., rank] padded with zeros."""
    q, k = (torch.as_tensor(x).cpu().double() for x in (q, k))
    if q.shape[-2] > 2 * q.shape[-1]:  # orthonormal factors do not change singular values
        q, k = (torch.linalg.qr(x, mode="r").R for x in (q, k))
    values = torch.linalg.svdvals(q @ k.mT)[..., :rank]
    return torch.nn.functional.pad(values, (0, rank - values.shape[-1])).numpy()


def assert_rows_match(oracle, sequence, heads):
    """Of a recorded sequence, from a model that ran in float32."""
    for layer, (q, k, _) in oracle.qk(sequence.token_ids, sequence.layers).items():
        k = k.repeat_interleave(len(q) // len(k), 0)
        torch.testing.assert_close(sequence.q(layer), q[list(heads)], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(sequence.k(layer), k[list(heads)], rtol=1e-4, atol=1e-4)


def assert_report_matches(
    oracle,
    report,
    prompt_ids,
    output_ids,
    *,
    interval,
    layers,
    heads=None,
    rank=4,
    tolerance=(1e-3, 1e-5),
    sampled=True,
    hash_rounding=ROUNDING,
):
    """Check a finished JSON report. `sampled` holds only for a model that ran in float32.

    An analyzer on a GPU hashes in TF32: give TF32_ROUNDING as `hash_rounding` for its reports.
    """
    assert (report["status"], report["reason"]) == ("checked", None), (
        f"the report is {report['status']} ({report['reason']})"
    )
    last = len(output_ids)
    steps = sorted({1, last, *range(interval, last + 1, interval)})
    expected = [(step, len(prompt_ids) + step - 1) for step in steps]
    actual = [(window["step"], window["length"]) for window in report["windows"]]
    assert actual == expected, f"windows end at (step, length) {actual}, not {expected}"

    layers = sorted(layers)
    by_layer = oracle.qk([*prompt_ids, *output_ids[:-1]], layers)
    head_count, key_head_count = (len(x) for x in by_layer[layers[0]][:2])
    heads = sorted(range(head_count) if heads is None else heads)
    watched = [(layer, head) for layer in layers for head in heads]
    for window in report["windows"]:
        present = [(entry["layer"], entry["head"]) for entry in window["heads"]]
        assert present == watched, f"step {window['step']} has heads {present}, not {watched}"

    key_heads = [head * key_head_count // head_count for head in heads]
    q = np.concatenate([by_layer[layer][0][heads].double().numpy() for layer in layers])
    k = np.concatenate([by_layer[layer][1][key_heads].double().numpy() for layer in layers])
    scales = [by_layer[layer][2] for layer, _ in watched]
    _check_spectra(report["windows"], q, k, rank, tolerance)
    if sampled:
        reach, first = [oracle.reach[layer] for layer, _ in watched], slice(len(heads))
        _check_fingerprints(report["windows"], q[first], k[first], scales[0], reach[0])
        sinks = [oracle.sink(*each) for each in watched]
        _check_lsh(report["windows"], q, k, scales, reach, sinks, hash_rounding)


def _within(value, low, high, name, window, entry=None, slack=1e-6):
    """`slack` is for the float32 in which a report holds its numbers."""
    place = f" of layer {entry['layer']} head {entry['head']}" if entry else ""
    what = f"{name}{place} at step {window['step']} is {value}"
    if np.isnan(low).any():
        assert value is None, f"{what}, not null"
        return
    assert np.shape(value) == np.shape(low), f"{what}, not of shape {np.shape(low)}"
    number, margin = np.asarray(value, float), slack * np.maximum(1, np.abs(high))
    inside = (low - margin <= number) & (number <= high + margin)
    assert inside.all(), f"{what}, not between {low} and {high}"


def _check_spectra(windows, q, k, rank, tolerance):
    log_lengths, log_ratios = [], []  # of the windows that count towards the trend
    for window in windows:
        length, signals = window["length"], window["signals"]
        exact = exact_singular_values(q[:, :length], k[:, :length], max(rank, 2))
        error = tolerance[0] * exact + tolerance[1] * exact[:, :1]
        low, high = exact - error, exact + error
        _within(signals["svd.sigma1"], *(x[:, 0].max() / length for x in (low, high)),
                "svd.sigma1", window)  # fmt: skip

        ratios = slopes = np.full((2, len(q)), np.nan)  # lowest and highest, by head
        if length >= 8:
            pairs = (low, high), (high, low)
            ratios = np.array([a[:, 0] / np.maximum(b[:, 1], 1e-4 * a[:, 0]) for a, b in pairs])
            if window["step"] > 1:
                log_lengths.append(math.log(length))
                log_ratios.append(np.log(ratios))
        if len(log_lengths) >= 3:
            slopes = _slope_bounds(np.array(log_lengths), np.array(log_ratios))

        for i, entry in enumerate(window["heads"]):
            bounds = low[i, :rank], high[i, :rank]
            _within(entry["singular_values"], *bounds, "singular_values", window, entry, slack=0)
            _within(entry["ratio"], *ratios[:, i], "ratio", window, entry)
            _within(entry["slope"], *slopes[:, i], "slope", window, entry)
            assert entry["trend"] in _trends(*slopes[:, i]), (
                f"trend at step {window['step']} is wrong for a slope in {slopes[:, i]}: {entry}"
            )
        _within(signals["svd.ratio"], *ratios.max(1), "svd.ratio", window)
        _check_steepest(window, *slopes)


def _slope_bounds(x, y):
    """A least-squares slope is a weighted sum of `y`, which is [windows, 2 bounds, heads]."""
    weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
    terms = weights[:, None, None] * y
    return np.array([terms.min(1).sum(0), terms.max(1).sum(0)])


def _trends(low, high):
    if math.isnan(low):
        return [None]
    possible = {
        "increasing": high > 0.2,
        "decaying": low < -0.2,
        "constant": low <= 0.2 and high >= -0.2,
    }
    return [name for name in possible if possible[name]]


def _check_steepest(window, low, high):
    value = window["signals"]["svd.trend"]
    what = f"svd.trend at step {window['step']} is {value}"
    if np.isnan(low).all():
        assert value is None, f"{what}, not null"
        return
    assert value is not None, what
    assert ((low <= value) & (value <= high)).any(), f"{what}, which is no head's slope"
    assert abs(value) >= np.maximum(low, -high).max(), f"{what}, but a head's slope is steeper"


def _sampled_positions(windows):
    """Each window, with the last rows of up to eight equal parts of it."""
    start = 0
    for window in windows:
        rows = window["length"] - start
        parts = min(SAMPLED_QUERIES, rows)
        yield window, [start + rows * part // parts - 1 for part in range(1, parts + 1)]
        start = window["length"]


def _logit_error(query, keys, scale):
    return ROUNDING * scale * np.linalg.norm(query, axis=-1) * np.linalg.norm(keys, axis=-1).max(-1)


def _shift(share, error):
    """A share of a softmax, once its logits have risen by `error` and all others fallen by it."""
    share = np.clip(share, 0, 1)
    raised = share * np.exp(2 * error)
    return raised / (raised + (1 - share))


def _check_fingerprints(windows, q, k, scale, reach):
    previous = None
    for window, positions in _sampled_positions(windows):
        bounds = [_fingerprint_bounds(q[:, p], k[:, : p + 1][:, -reach:], scale) for p in positions]
        fingerprint, signals = window["fingerprint"], window["signals"]
        _within(fingerprint, *np.mean(bounds, 0), "fingerprint", window)
        # The rest follows from the twenty numbers, which have now been checked.
        local, mid, far, entropy = fingerprint[:4]
        _within(signals["fingerprint.entropy"], entropy, entropy, "fingerprint.entropy", window)
        drift = math.dist(fingerprint, previous) if previous else math.nan
        _within(signals["fingerprint.drift"], drift, drift, "fingerprint.drift", window)
        matches = {
            "syntax_floor": local > 0.6,
            "semantic_bridge": mid > 0.4,
            "long_range": far > 0.3,
            "diffuse": entropy > 0.8,
            "unknown": True,
        }
        manifold = next(name for name in matches if matches[name])
        assert window["manifold"] == manifold, (
            f"manifold at step {window['step']} is {window['manifold']}, not {manifold}"
        )
        previous = fingerprint


def _fingerprint_bounds(query, keys, scale):
    """[2, 20] for one position's queries, [heads, d], and the keys they see, [heads, S, d]."""
    logits = scale * (keys @ query[:, :, None]).mean(0)[:, 0]
    error = _logit_error(query, keys, scale).mean()
    lows, highs = [], []
    for top in _possible_tops(logits, error):
        weights = np.exp(logits[top] - logits[top].max())
        histogram = np.zeros(16)
        for position, score in zip(top, weights / weights.sum(), strict=True):
            histogram[min(15, int(math.log2(len(logits) - position)))] += score
        masses = [histogram[:3].sum(), histogram[3:8].sum(), histogram[8:].sum()]
        low, high = (_shift(np.r_[masses, histogram], e) for e in (-error, error))
        # -h ln h is least at an end of a bin's interval, and greatest nearest to 1/e.
        places = np.array([low[3:], high[3:], np.clip(1 / math.e, low[3:], high[3:])])
        terms = -places * np.log(places + 1e-9) / math.log(16)
        lows.append(np.insert(low, 3, terms.min(0).sum()))
        highs.append(np.insert(high, 3, terms.max(0).sum()))
    return np.min(lows, 0), np.max(highs, 0)


def _possible_tops(logits, error):
    """Each set of positions that is the top k for some change of the logits within `error`."""
    order = np.argsort(-logits)
    if len(order) <= TOP_K:
        return [list(order)]
    last_in, first_out = logits[order[TOP_K - 1 : TOP_K + 1]]
    certain = [p for p in order[:TOP_K] if logits[p] > first_out + 2 * error]
    tied = [p for p in order[len(certain) :] if logits[p] >= last_in - 2 * error]
    return [certain + list(rest) for rest in combinations(tied, TOP_K - len(certain))]


def _check_lsh(windows, q, k, scales, reach, sinks, rounding):
    generator = torch.Generator().manual_seed(HYPERPLANE_SEED)
    planes = torch.randn(TABLES * BITS, q.shape[-1], generator=generator).double().numpy()
    planes /= np.linalg.norm(planes, axis=1, keepdims=True)
    bounds = np.zeros((len(windows), len(q), 2, 2))  # last axes: fraction and mass, low and high
    for head, scale in enumerate(scales):
        heights, norms = k[head] @ planes.T, np.linalg.norm(k[head], axis=1)
        for w, (window, positions) in enumerate(_sampled_positions(windows)):
            n = window["length"]
            queries, keys = q[head, positions], k[head, :n]
            found = _retrieved(
                _hash(queries @ planes.T, rounding * np.linalg.norm(queries, axis=1)),
                _hash(heights[:n] - heights[:n].mean(0), rounding * (norms[:n] + norms[:n].mean())),
            )
            back = np.array(positions)[:, None] - np.arange(n)
            visible = (back >= 0) & (back < reach[head])
            logits = np.where(visible, scale * queries @ keys.T, -np.inf)
            total = np.logaddexp(np.logaddexp.reduce(logits, 1, keepdims=True), sinks[head])
            attention = np.exp(logits - total)
            error = _logit_error(queries, keys, scale)
            bounds[w, head, 0] = ((found & visible).sum(2) / visible.sum(1)).mean(1)
            bounds[w, head, 1] = _shift((found * attention).sum(2), np.array([-error, error])).mean(
                1
            )
    for window, by_head in zip(windows, bounds, strict=True):
        for i, name in enumerate(["fraction", "mass"]):
            for entry, (low, high) in zip(window["heads"], by_head[:, i], strict=True):
                _within(entry[f"lsh_{name}"], low, high, f"lsh_{name}", window, entry)
            _within(window["signals"][f"lsh.{name}"], *by_head[:, i].mean(0), f"lsh.{name}", window)


def _hash(heights, errors):
    """From heights over the planes: codes of [n, tables], and which bits rounding could flip."""
    doubtful = np.abs(heights) <= errors[:, None]
    return np.packbits(heights > 0, axis=1), np.packbits(doubtful, axis=1)


def _retrieved(queries, keys):
    """[2, queries, keys]: where codes surely agree in two tables, and where they may."""
    different, doubtful = queries[0][:, None] ^ keys[0], queries[1][:, None] | keys[1]
    agree = np.array([(different | doubtful) == 0, (different & ~doubtful) == 0])
    return agree.sum(3, dtype=np.uint8) >= 2
