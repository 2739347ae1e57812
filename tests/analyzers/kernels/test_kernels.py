"""Each kernel against its torch twin: on a GPU, and interpreted or emulated on the CPU."""

import pytest
import torch

from analyzers.kernels import cuda, eigenvalues, simhash
from tests.analyzers.kernels import cuda_on_cpu
from tests.support.interpreter import assert_matches_in_interpreter


def check_simhash(device, rounding):
    for batch, n, d, tables in [((2, 2), 70, 64, 11), ((), 1, 5, 1), ((1,), 9, 80, 150),
                                ((1,), 65, 128, 17), ((1,), 3, 256, 17)]:  # fmt: skip
        x = torch.randn(*batch, d, n).mT  # not contiguous
        planes = torch.randn(tables, simhash.BITS, d)
        codes = simhash.simhash_triton(x.to(device), planes.to(device)).cpu()
        assert (codes.shape, codes.dtype) == ((*batch, tables, n), torch.uint8)
        different = codes ^ simhash.simhash_torch(x, planes)
        for bit, normals in enumerate(planes.unbind(1)):
            clear = (normals @ x.mT).abs() > rounding * (normals.abs() @ x.abs().mT)
            assert clear.float().mean() > 0.9
            assert not ((different >> bit) & 1)[clear].any()


def check_collisions(device):
    for batch, tables, m, n in [((2, 2), 7, 33, 129), ((), 1, 1, 1), ((1,), 150, 24, 50)]:
        a, b = (torch.randint(253, 256, (*batch, tables, size)).byte() for size in (m, n))
        b[..., 0] = a[..., 0]  # a count of `tables`, which is past a signed byte
        counts = simhash.collisions_triton(a.to(device), b.to(device)).cpu()
        assert torch.equal(counts, simhash.collisions_torch(a, b))
        assert counts.max() == tables


def check_eigenvalues(device, sizes, whole):
    for d in sizes:
        rotation = torch.linalg.qr(torch.randn(d, d, dtype=torch.float64)).Q
        index = torch.arange(d, dtype=torch.float64)
        spectra = [0.9**index, 1e40 * 1e-3**index, 1e-40 * (index == 0).double(), 1 - 1e-6 * index]
        # Float32 would lose a flat floor under two spikes, were it to begin before they are out.
        spectra += [(index < 2) + 1e-5 / (1 + index), (1 + index) ** -3]
        matrices = [rotation * spectrum @ rotation.mT for spectrum in spectra]
        hidden = torch.diag(spectra[-2].flip(0))  # its spikes come last
        matrices = torch.stack([*matrices, hidden, torch.diag(index), 0 * rotation])
        matrices = matrices.unflatten(0, (3, 3))
        # Asked for all eigenvalues, it stays in float64. Asked for a few, it turns to float32.
        for count, share in [(d, 1e-8)] * (d in whole) + [(min(d, 4), 1e-5)]:
            values = eigenvalues.top_eigenvalues_fused(matrices.triu().to(device), count).cpu()
            expected = eigenvalues.top_eigenvalues_torch(matrices, count)
            assert values.shape == expected.shape
            error = (values - expected).abs()
            assert (error <= share * expected + 1e-14 * expected[..., :1]).all(), (d, count)
    spoiled = torch.full((1, 5, 5), torch.nan, dtype=torch.float64, device=device)
    assert eigenvalues.top_eigenvalues_fused(spoiled, 2).isnan().all()
    assert eigenvalues.top_eigenvalues_fused(spoiled[:0], 2).shape == (0, 2)


@pytest.mark.gpu
def test_kernels_match_their_twins_on_a_gpu():
    torch.manual_seed(0)
    check_simhash("cuda", rounding=2**-9)  # TF32 cuts both factors to ten bits
    check_collisions("cuda")
    sizes = [1, 5, 16, 64, 80, 128, 192, 256]
    check_eigenvalues("cuda", sizes, whole=sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [128, 192, 256])
def test_eigenvalues_are_the_same_in_every_block_of_a_full_gpu(d):
    """A race between a block's threads would show."""
    torch.manual_seed(0)
    x = torch.randn(d, 300, dtype=torch.float64) / torch.arange(1, d + 1)[:, None]
    values = eigenvalues.top_eigenvalues((x @ x.T).cuda().expand(5000, -1, -1), 4).cpu()
    assert (values == values[0]).all()
    torch.testing.assert_close(values[0], torch.linalg.svdvals(x)[:4] ** 2, rtol=1e-5, atol=0)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("file", ["congruence.cu", "tridiagonal.cu"])
def test_cuda_kernels_compile(file, architecture):
    assert bytes(cuda.build(file, architecture, **eigenvalues.macros(40)).code)[:4] == b"\x7fELF"


@pytest.mark.slow
def test_the_largest_matrix_fits_a_blocks_shared_memory():
    """The compiler refuses a kernel that takes more than every GPU has."""
    largest = eigenvalues.macros(eigenvalues.MAX_SIZE)
    assert bytes(cuda.build("tridiagonal.cu", "sm_80", **largest).code)[:4] == b"\x7fELF"


@cuda_on_cpu.needs_compiler
@pytest.mark.slow
def test_kernels_match_their_twins_in_the_interpreter():
    assert_matches_in_interpreter("tests.analyzers.kernels.test_kernels")


def test_the_twins_follow_the_definitions():
    torch.manual_seed(0)
    x, planes = torch.randn(5, 6), torch.randn(3, simhash.BITS, 6)
    codes = [
        [sum(2**bit for bit, plane in enumerate(table) if plane @ vector > 0) for vector in x]
        for table in planes
    ]
    assert simhash.simhash(x, planes).tolist() == codes
    a, b = torch.tensor([[1, 2], [3, 4]]).byte(), torch.tensor([[1, 1, 2], [3, 4, 0]]).byte()
    assert simhash.collisions(a, b).tolist() == [[2, 1, 0], [0, 1, 1]]


if __name__ == "__main__":
    torch.manual_seed(0)
    check_simhash("cpu", rounding=1e-6)
    check_collisions("cpu")
    cuda.module = cuda_on_cpu.module
    check_eigenvalues("cpu", [1, 5, 34, 128, 136], whole=[1, 5])
    print("matched")
