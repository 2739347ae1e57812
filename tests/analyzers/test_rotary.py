import pytest
import torch

from analyzers.kernels.unrotate import undo_rotary
from analyzers.rotary import measure_rotary

POSITIONS = [0, *(2**n for n in range(17)), 131071]
DIM = 32


def rotate(rows, positions, frequencies, interleaved):
    """By explicit matrices. `rows` is [n, layers, heads, dim], `frequencies` [layers, pairs]."""
    layers, pairs = frequencies.shape
    matrices = torch.eye(DIM).double().repeat(len(rows), layers, 1, 1)
    for pair in range(pairs):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        angles = torch.tensor(positions)[:, None] * frequencies[:, pair]
        matrices[..., i, i] = matrices[..., j, j] = angles.cos()
        matrices[..., j, i], matrices[..., i, j] = angles.sin(), -angles.sin()
    return rows.double() @ matrices.mT


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [16, 4])
def test_a_rotation_measured_in_bfloat16_is_undone_at_any_position(pairs, interleaved):
    torch.manual_seed(0)
    usual = 5e5 ** -(torch.arange(pairs).double() / pairs)
    frequencies = torch.stack([usual, usual / torch.linspace(1, 8, pairs), 0 * usual])
    key = torch.randn(1, 3, 2, DIM).expand(len(POSITIONS), -1, -1, -1)
    rotary = measure_rotary(rotate(key, POSITIONS, frequencies, interleaved).bfloat16(), POSITIONS)

    rows, positions = torch.randn(4, 3, 5, DIM), [3, 777, 54321, 127000]
    rotated = rotate(rows, positions, frequencies, interleaved).float()
    kept = rotated.clone()
    assert (undo_rotary(rotary, rotated, torch.tensor(positions)) - rows).abs().max() < 0.03
    assert (rotated - rows).abs().max() > 1
    assert torch.equal(rotated, kept)


def test_keys_that_stay_or_do_not_turn_have_no_rotary_embedding():
    keys = torch.randn(len(POSITIONS), 2, 2, DIM)
    assert measure_rotary(keys, POSITIONS) is None
    assert measure_rotary(keys[:1].expand_as(keys), POSITIONS) is None
