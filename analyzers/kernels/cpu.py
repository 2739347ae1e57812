"""What the CPU's Numba kernels share: 16-bit floats, and torch's threads."""

from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# NumPy has no bfloat16, and Numba no float16, so each travels as a kind of integer.
CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}
compiled = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
parallel = numba.njit(cache=True, nogil=True, parallel=True, error_model="numpy")


def use_torch_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # as it starts, Numba resets the OpenMP that they share
        torch.set_num_threads(threads)


@intrinsic
def widen(_: Any, carrier: Any) -> Any:
    """The float32 that a carrier stands for."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,), word = arguments, ir.IntType(32)
        if carrier == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(value, word), word(16)), ir.FloatType())
        if carrier == types.int16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), ir.FloatType())
        return value

    return types.float32(carrier), generate
