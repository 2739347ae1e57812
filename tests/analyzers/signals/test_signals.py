"""The analyzers on made-up rows whose signals are known."""

import math

import numpy as np
import pytest
import torch

from analyzers.catalog import ANALYZERS, SIGNALS
from analyzers.heads import Heads
from analyzers.history import History
from analyzers.kernels.absorb import sample_positions
from analyzers.signals import fingerprint, sparsity, spectra
from analyzers.windows import Windows

ONE_HEAD = Heads((0,), (0,), (0,), 16, scales=(0.25,))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def measure_each(analyzer, rows, lengths, heads=ONE_HEAD):
    """The results of windows that end at `lengths`, of which the first is the prompt's."""
    history, results = History(heads, "gram"), []
    for length in lengths:
        history.append(rows[history.length : length], length - lengths[0] + 1, length)
        values = analyzer.measure(Windows(heads, 4, [history]))
        results.append({name: value[0].squeeze() for name, value in values.items()})
    return results


def test_each_analyzer_gives_the_signals_that_it_declares():
    heads = Heads((1, 2), (0, 1, 2), (0, 0, 0), 16, scales=(0.25, 0.25))
    for analyzer in ANALYZERS:
        [values] = measure_each(analyzer, torch.randn(9, *heads.row_shape), [9], heads)
        for signal in analyzer.SIGNALS:
            assert SIGNALS[signal.name] is signal
            assert values[signal.name].shape == ((2, 3) if signal.over_heads else ())


def test_sampled_positions():
    assert sample_positions(5, 8) == [5, 6, 7]
    assert sample_positions(100, 132) == list(range(103, 132, 4))
    assert sample_positions(0, 10) == [0, 1, 2, 4, 5, 6, 7, 9]


def test_the_ratio_is_undefined_when_short_or_zero_and_capped_at_rank_one():
    short, long = measure_each(spectra, torch.ones(8, 1, 2, 16), [7, 8])
    assert short["svd.ratio"].isnan()
    assert long["svd.ratio"].item() == pytest.approx(1e4)
    assert long["svd.sigma1"].item() == pytest.approx(16)
    [zero] = measure_each(spectra, torch.zeros(8, 1, 2, 16), [8])
    assert zero["svd.ratio"].isnan()
    assert zero["svd.sigma1"] == 0


@pytest.mark.parametrize("prompt", [5, 1_000_000])
def test_the_trend_is_the_slope_from_the_third_window_with_a_ratio(prompt):
    heads = Heads((0,), (0,), (0,), 2, scales=(1.0,))
    lengths = list(range(prompt, prompt + 9))
    results = measure_each(spectra, torch.randn(lengths[-1], 1, 2, 2), lengths, heads)
    x, y = [], []
    for length, result in zip(lengths, results, strict=True):
        if length >= 8 and length > prompt:
            x.append(math.log(length / prompt))
            y.append(math.log(result["svd.ratio"]))
        slope = np.polyfit(x, y, 1)[0] if len(x) >= 3 else math.nan
        assert result["svd.trend"].item() == pytest.approx(slope, rel=1e-6, nan_ok=True)


def test_trend_names():
    names = [spectra.trend_name(slope) for slope in (0.21, 0.2, -0.2, -0.21, math.nan)]
    assert names == ["increasing", "constant", "constant", "decaying", None]


@pytest.mark.parametrize(
    ("distance", "bin_", "name"),
    [
        (1, 0, "syntax_floor"),
        (7, 2, "syntax_floor"),
        (8, 3, "semantic_bridge"),
        (255, 7, "semantic_bridge"),
        (256, 8, "long_range"),
        (70_000, 15, "long_range"),
    ],
)
def test_a_fingerprint_bins_the_distance(distance, bin_, name):
    distances = torch.arange(70_000, 0, -1)
    numbers = fingerprint.fingerprints(50.0 * (distances == distance), distances).tolist()
    assert numbers[3:] == pytest.approx([0, *(float(b == bin_) for b in range(16))], abs=1e-6)
    assert fingerprint.manifold(numbers) == name


def test_manifolds_without_a_dominant_range():
    assert fingerprint.manifold([0.4, 0.35, 0.25, 0.81]) == "diffuse"
    assert fingerprint.manifold([0.4, 0.35, 0.25, 0.8]) == "unknown"


def test_the_fingerprint_reads_the_shallowest_layer_in_any_order():
    rows = torch.randn(30, 2, 2, 16)
    heads = Heads((9, 3), (0,), (0,), 16, scales=(0.25, 0.25))
    [both] = measure_each(fingerprint, rows, [30], heads)
    [alone] = measure_each(fingerprint, rows[:, 1:], [30])
    torch.testing.assert_close(both["fingerprint"], alone["fingerprint"])


def test_hashing_finds_the_keys_that_queries_point_at_despite_a_common_offset():
    """Every tenth key is the query itself, and the others point the opposite way."""
    query, length = 4 * torch.randn(16), 800
    keys = torch.where(torch.arange(length)[:, None] % 10 == 0, query, -query)
    rows = torch.stack([query.expand(length, 16), keys + 100 * torch.randn(16)], 1)[:, None]
    [result] = measure_each(sparsity, rows, [length])
    assert result["lsh.fraction"].item() == pytest.approx(0.1)
    assert result["lsh.mass"].item() == pytest.approx(1)
