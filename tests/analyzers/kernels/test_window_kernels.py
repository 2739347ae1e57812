"""The kernels that read histories, against their twins: on a GPU, and on the CPU."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from analyzers.heads import Heads
from analyzers.history import History
from analyzers.kernels import absorb, congruence, cuda, simhash, unrotate
from analyzers.kernels.unrotate import undo_rotary
from analyzers.rotary import Rotary, turns_per_position
from analyzers.windows import Windows
from tests.analyzers.kernels import cuda_on_cpu
from tests.support.interpreter import assert_matches_in_interpreter

# Five heads of one key head, which are two quads, and one of another.
HEADS = Heads((7, 3), (0, 1, 2, 3, 4, 11), (0, 0, 0, 0, 0, 2), 16, scales=(0.25, 0.1))
BY_HEAD = ((0.01, 0.0, 0.1, 0.2, 0.0, 0.3), (0.0, 0.02, 0.0, 0.1, 0.1, 0.0))
SHAPED = replace(HEADS, soft_caps=(0.0, 3.0), alibi_slopes=BY_HEAD, sinks=BY_HEAD[::-1])
SLIDING = replace(HEADS, sliding_windows=(0, 40))


def noise(heads, length, dtype):
    return (torch.randn(length, *heads.row_shape) + torch.randn(heads.dim)).to(dtype)


def history_of(heads, rows, prompt=None):
    history, prompt = History(heads, "gram"), prompt or len(rows)
    history.append(rows[:prompt], 1, prompt)
    if prompt < len(rows):
        history.append(rows[prompt:], len(rows) - prompt + 1, len(rows))
    return history


def check_absorb(device, dim, dtype):
    """Two histories in each launch. The second continues a checkpoint of the first."""
    heads = replace(HEADS, dim=dim)
    rows = noise(heads, 300, dtype)

    def grow(method, device, add):
        first, second = History(heads, method), History(heads, method)
        add([first.reserve(rows[:3].to(device), 1, 295), second.reserve(rows[:1].to(device), 1, 1)])
        second, states = first.checkpoint(), []
        for step, end, stop in [(1, 295, 4), (1, 295, 290), (1, 295, 295), (6, 300, 300)]:
            own, other = rows[first.length : stop].to(device), -rows[stop - 1 : stop].to(device)
            add([second.reserve(other, 1, 7), first.reserve(own, step, end)])
            for each in (first, second):
                tensors = each.keys(), each.sampled, *each.sums
                states.append([x if x is None else x.to("cpu", copy=True) for x in tensors])
        return states

    expected = grow("gram", "cpu", absorb.absorb)
    for method in ("gram", "lanczos"):
        found = grow(method, device, absorb.absorb_triton)
        for (keys, sampled, sums, grams), twin in zip(found, expected, strict=True):
            assert torch.equal(keys, twin[0])
            assert torch.equal(sampled, twin[1])
            torch.testing.assert_close(sums, twin[2], rtol=1e-13, atol=1e-12)
            if method == "gram":
                torch.testing.assert_close(grams, twin[3], rtol=1e-13, atol=1e-12)
    for (keys, _, _, grams), own in zip(
        expected[-2:], [rows, torch.cat([rows[:3], -rows[[3, 289, 294, 299]]])], strict=True
    ):
        wide = own.double().movedim(0, -2)
        assert torch.equal(keys, own[:, :, 6:])
        torch.testing.assert_close(absorb.unpack(grams, dim), wide.mT @ wide)


def check_congruence(device, dim):
    heads = Heads((1, 2), (0, 1, 5), (0, 0, 2), dim, scales=(1.0, 1.0))
    varied, short = (noise(heads, length, torch.float32) for length in (3 * dim, 2))
    varied *= torch.logspace(0, -6, dim)
    varied[:, 0, -1, dim // 2] = 0
    grams = [history_of(heads, rows).sums.grams for rows in (varied, short, short[:1], 0 * short)]
    diagonal = torch.eq(*torch.triu_indices(dim, dim))
    grams[2][..., diagonal] *= 1 - 1e-11  # as after much rounding: it takes more jitter
    found = congruence.congruent_fused(heads, [gram.to(device) for gram in grams]).cpu()
    expected = congruence.congruent_torch(heads, grams)
    assert torch.linalg.cholesky_ex(absorb.unpack(grams[2], dim)).info.all() or dim == 1
    values, expected = torch.linalg.eigvalsh(found, "U"), torch.linalg.eigvalsh(expected)
    assert ((values - expected).abs() <= 1e-9 * expected.abs() + 1e-11 * expected[..., -1:]).all()


def rounded_simhash(x, planes):
    """The kernel hashes in float16, which flips about one bit in 5,000."""
    x = x * (1 / x.abs().amax(-1, keepdim=True).clamp(min=1e-37))
    return simhash.simhash_torch(x.half().float(), planes.half().float())


def check_sampled_attention(device, heads, dtype):
    rows = [noise(heads, length, dtype) for length in (300, 3, 40)]
    rows[2][:, 0] *= 1e3 if dtype == torch.float16 else 1e6  # past what a hash's float16 holds
    rows[2][:, 0, :6] *= 1e-3 if dtype == torch.float16 else 1e-12
    prompts = (300, 3, 35)
    with patch("analyzers.windows.simhash", rounded_simhash):
        expected = Windows(
            heads, 1, [*map(history_of, [heads] * 3, rows, prompts)]
        ).attend_sampled_torch()
    histories = [*map(history_of, [heads] * 3, [each.to(device) for each in rows], prompts)]
    retrieved, mass, logits = (
        each.cpu() for each in Windows(heads, 1, histories).attend_sampled_triton()
    )
    torch.testing.assert_close(logits, expected.shallow_logits, rtol=1e-4, atol=1e-4)
    assert expected.retrieved.mean() > 2
    same = (retrieved == expected.retrieved) & ((mass - expected.mass).abs() < 1e-4)
    assert (~same).sum() <= 1  # the order of a float32 sum may flip a bit


def check_unrotate(device, dim, pairs, interleaved, dtype):
    frequencies = torch.rand(2, pairs).double().tolist()
    rotary = Rotary(tuple(map(tuple, frequencies)), interleaved) if pairs else None
    heads = replace(HEADS, dim=dim, rotary=rotary)
    keys = [history_of(heads, noise(heads, n, dtype)).pages for n in (300, 5)]
    centre = torch.randn(keys[0][0].shape[1:])
    directions = F.normalize(torch.randn(2, 2, 2, 32, dim), dim=-1)
    moved = [[page.to(device) for page in pages] for pages in keys]
    found = unrotate.nearest_triton(
        heads, moved, [270, 1], directions.to(device), centre.to(device)
    )
    expected = unrotate.nearest_torch(heads, keys, [270, 1], directions, centre)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-5)
    if rotary:
        rows = torch.randn(3, 2, 19, dim).to(dtype)
        positions = torch.tensor([0, 77, 3_000_001])
        turns = turns_per_position(rotary, torch.device(device))
        plain = unrotate.undo_triton(rows.to(device), positions.to(device), turns, interleaved)
        torch.testing.assert_close(
            plain.cpu(), undo_rotary(rotary, rows, positions), rtol=0, atol=1e-5
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [
        (128, "bfloat16"),
        (64, "float16"),
        (80, "float32"),
        (192, "bfloat16"),
        (256, "bfloat16"),
        (256, "float32"),
    ],
)
def test_kernels_match_their_twins_on_a_gpu(dim, dtype):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    check_absorb("cuda", dim, dtype)
    if dim <= 128:
        check_congruence("cuda", dim)
    check_sampled_attention("cuda", replace(HEADS if dim == 128 else SHAPED, dim=dim), dtype)
    check_sampled_attention("cuda", replace(SLIDING, dim=dim), dtype)
    pairs = {128: 64, 64: 0, 80: 16, 192: 96}.get(dim, 32)
    check_unrotate("cuda", dim, pairs, dim > 128, dtype)


@cuda_on_cpu.needs_compiler
@pytest.mark.slow
def test_kernels_match_their_twins_in_the_interpreter():
    assert_matches_in_interpreter("tests.analyzers.kernels.test_window_kernels")


if __name__ == "__main__":
    torch.manual_seed(0)
    check_absorb("cpu", 70, torch.float16)
    cuda.module = cuda_on_cpu.module
    check_congruence("cpu", 67)
    check_sampled_attention("cpu", replace(SHAPED, dim=24), torch.float32)
    check_sampled_attention("cpu", SLIDING, torch.float32)
    for shape in [(32, 16, False), (20, 4, False), (16, 8, True), (7, 0, False)]:
        check_unrotate("cpu", *shape, torch.float32)
    print("matched")
