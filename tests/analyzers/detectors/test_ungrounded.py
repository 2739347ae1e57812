from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from analyzers.detectors import ungrounded
from analyzers.detectors.detector import Example, score
from analyzers.detectors.regression import regress
from analyzers.heads import Heads
from analyzers.history import History
from analyzers.kernels.unrotate import undo_rotary
from analyzers.rotary import Rotary
from analyzers.windows import Windows

ROTARY = Rotary(((1.0, 0.3, 0.1, 0.03),) * 2, interleaved=False)
HEADS = Heads((3, 7), (0, 1, 2), (0, 0, 1), 8, (1.0, 1.0), rotary=ROTARY)
VOCABULARY = torch.randn(500, *HEADS.row_shape, generator=torch.Generator().manual_seed(0))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def example_of(prompt, output, label=0):
    """From a model whose queries and keys depend only on the token and its position."""
    tokens = np.r_[prompt, output].astype(np.int32)
    rows = undo_rotary(ROTARY, VOCABULARY[tokens], -torch.arange(len(tokens)))
    return Example(HEADS, rows, tokens, len(prompt), np.zeros(len(tokens), bool), label)


def examples(count, seed):
    random = np.random.default_rng(seed)
    for label in np.arange(count) % 2:
        prompt = random.choice(500, random.integers(10, 40))
        yield example_of(prompt, random.choice(500 if label else prompt, 12), int(label))


def history_of(example, device="cpu"):
    history, prompt = History(HEADS, "gram"), example.prompt_length
    history.append(example.rows[:prompt].to(device), 1, prompt)
    if output := len(example.rows) - prompt:
        history.append(example.rows[prompt:].to(device), output + 1, prompt + output)
    return history


def measure(weights, batch, device="cpu"):
    weights = {name: tensor.to(device) for name, tensor in weights.items()}
    windows = Windows(HEADS, 1, [history_of(example, device) for example in batch])
    return ungrounded.measure(weights, windows)["ungrounded.score"].cpu()


@pytest.fixture(scope="module")
def weights():
    return ungrounded.fit(list(examples(200, seed=0)))


def test_output_from_the_prompt_scores_below_output_from_elsewhere(weights):
    held_out = list(examples(60, seed=1))
    scores = [score(ungrounded, weights, example) for example in held_out]
    assert roc_auc_score([example.label for example in held_out], scores) == 1
    assert 0 < min(scores) < 0.5 < max(scores) < 1


def test_a_source_is_found_anywhere_in_a_long_prompt(weights):
    source, filler = np.arange(10), np.resize(np.arange(100, 110), 3000)
    near = score(ungrounded, weights, example_of(source, source))
    for place in (0, 1020, 3000):
        far = example_of(np.insert(filler, place, source), source)
        assert score(ungrounded, weights, far) == pytest.approx(near, abs=1e-4)
    assert score(ungrounded, weights, example_of(filler, source)) > 0.5 > near


def test_only_recent_output_counts_and_it_cannot_ground_itself(weights):
    prompt, invented = np.arange(32), np.arange(100, 132)
    outputs = invented, np.r_[prompt, invented], np.r_[invented, invented]
    first, *others = measure(weights, [example_of(prompt, output) for output in outputs]).tolist()
    assert first > 0.5
    assert others == pytest.approx([first, first], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_gives_what_each_sequence_gives_alone(weights, device):
    batch = [*examples(3, seed=2), example_of([1], [2]), example_of(np.arange(90), np.arange(70))]
    together = measure(weights, [*batch, example_of(np.arange(20), [])], device)
    alone = torch.cat([measure(weights, [example]) for example in batch])
    torch.testing.assert_close(together[:-1], alone, atol=1e-3, rtol=0)
    assert together[-1].isnan(), "a sequence at step 1 has no output to judge"


def test_a_model_without_a_rotary_embedding_is_fitted_too():
    def plain(example):
        heads = replace(HEADS, rotary=None)
        return replace(example, heads=heads, rows=VOCABULARY[example.token_ids].bfloat16())

    weights = ungrounded.fit([*map(plain, examples(100, seed=0))])
    grounded, invented = (score(ungrounded, weights, plain(e)) for e in examples(2, seed=1))
    assert grounded < 0.5 < invented


def test_the_regression_agrees_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(300, 5, generator=generator) * torch.arange(1, 6) + 3
    labels = (x[:, 0] + torch.randn(300, generator=generator) > 3).float()
    slopes, bias = regress(x, labels, 1e-4)
    standard = ((x - x.mean(0)) / x.std(0)).numpy()
    expected = LogisticRegression(C=1 / (1e-4 * 300), tol=1e-8).fit(standard, labels.numpy())
    np.testing.assert_allclose(x @ slopes + bias, expected.decision_function(standard), atol=0.01)
