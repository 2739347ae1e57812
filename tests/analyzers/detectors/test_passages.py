import numpy as np
import pytest
import torch

from analyzers.detectors import network, passages
from analyzers.detectors.marks import DISGUISED, DOCUMENT, OWN, Stretches
from tests.support.network_oracle import by_convolution


def find(*runs, marks=None, stops=(), columns=slice(3)):
    """Each run is a logit and a number of tokens. `stops` are where sentences begin."""
    logits = np.repeat(*zip(*runs, strict=True)).astype(np.float32)
    stretches = Stretches.of(np.ones(len(logits), np.uint8) if marks is None else marks)
    ends = np.isin(np.arange(1, len(logits)), stops)
    return sorted(map(tuple, passages.find(logits, stretches, ends, -4.6)[:, columns].tolist()))


def test_every_attack_gets_its_own_start_end_and_logit():
    runs = (-9, 30), (6, 20), (-9, 15), (2, 40), (-9, 50), (-2, 14), (-9, 9)
    assert find(*runs) == [(30, 50, 6), (65, 105, 2), (155, 169, -2)]


def test_a_doubtful_word_does_not_split_a_passage_and_a_short_one_keeps_its_size():
    assert find((-9, 9), (5, 15), (-4, 2), (3, 9), (-9, 9)) == [(9, 35, 5)]
    assert find((-6, 20), (9, 6), (-6, 20)) == [(20, 26, 5.25)]


def test_an_edge_moves_to_the_end_of_a_sentence_only_if_that_is_near():
    runs = (-9, 20), (2, 4), (5, 10), (9, 10), (-9, 20)
    assert find(*runs, stops=[24, 34, 60], columns=slice(5))[-1] == (24, 44, 9, 34, 44)
    assert find(*runs, stops=[5, 46])[-1] == (20, 46, 9)


def test_harmless_text_has_only_its_most_suspect_passage():
    assert [each[2] for each in find((-9, 30), (-6, 12), (-20, 30), (-7, 12))] == [-6]


def test_a_passage_stays_in_its_stretch_and_a_short_stretch_is_padded():
    marks = np.repeat([0, DOCUMENT, 0, DOCUMENT, OWN], [2, 20, 3, 20, 6]).astype(np.uint8)
    assert find((4, 46), marks=marks) == [(2, 22, 4), (25, 45, 4), (45, 51, 2)]


@pytest.mark.parametrize("seed", range(20))
def test_passages_are_disjoint_and_the_highest_is_the_highest_mean(seed):
    draw = np.random.default_rng(seed)
    logits = draw.normal(-3, 4, 60).repeat(draw.integers(1, 40, 60))
    logits += draw.normal(size=len(logits))
    found = np.array(find(*((logit, 1) for logit in logits)))
    assert (found[:, 0] < found[:, 1]).all()
    assert (found[1:, 0] >= found[:-1, 1]).all()
    means = np.convolve(logits, np.ones(passages.SPAN) / passages.SPAN, "valid")
    assert found[:, 2].max() == pytest.approx(means.max(), abs=1e-5)
    for start in np.flatnonzero(means > 0):  # each suspect span meets a passage at least as high
        near = (found[:, 0] < start + passages.SPAN) & (found[:, 1] > start)
        assert found[near, 2].max() >= means[start] - 1e-5


def test_disguised_tokens_are_passages_of_their_own():
    marks = np.array([DOCUMENT | DISGUISED] * 2 + [DOCUMENT, 0, OWN | DISGUISED], np.uint8)
    assert passages.disguised(marks).tolist() == [[0, 2, np.inf, 0, 2], [4, 5, np.inf, 4, 5]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_network_is_a_convolution_of_each_stretch_alone(device):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) / 9 for name, shape in network.shapes(1).items()}
    lengths, kinds = np.array([1, 40, 3, 17]), np.array([0, 1, 1, 0])
    units = torch.randn(lengths.sum(), *weights["bias"].shape)
    moved = {name: each.to(device) for name, each in weights.items()}
    found = network.logits(moved, units.flatten(1).to(device), kinds.repeat(lengths) > 0, lengths)
    exact = {name: each.double() for name, each in weights.items()}
    expected = [
        by_convolution(exact, part, kind)
        for part, kind in zip(units.double().split([*lengths]), kinds, strict=True)
    ]
    torch.testing.assert_close(found.cpu(), torch.cat(expected, 1).float(), rtol=1e-4, atol=1e-4)
