"""A byte for each key of a page, in which one program counts collisions.

The additions are scattered, and the GPU's own memory takes them one by one. So they go to the
program's shared memory, which Triton offers only through PTX. Its interpreter runs no PTX, and
counts in the `spare` words instead.
"""

import triton
import triton.language as tl

from analyzers.lsh.index import PAGE

SHARED = tl.constexpr(not triton.knobs.runtime.interpret)
WORDS = tl.constexpr(PAGE // 4)
_RESERVE = tl.constexpr(f"{{ .shared .align 16 .b8 tally[{PAGE}]; mov.u32 $0, tally; }}")
_ADD = tl.constexpr("{ .reg .pred p; setp.ge.s32 p, $3, 0; @p red.shared.add.u32 [$1], $2; }")


@triton.jit
def new_tally(spare: tl.tensor) -> tl.tensor:
    """The address of WORDS words, all set to zero."""
    if SHARED:
        tally = tl.inline_asm_elementwise(_RESERVE, "=r", [], tl.int32, False, 1)
        words = tally + 4 * tl.arange(0, WORDS)
        tl.inline_asm_elementwise("st.shared.b32 [$1], 0;", "=r,r", [words], tl.int32, False, 1)
    else:
        tally = spare
        tl.store(tally + tl.arange(0, WORDS), 0)
    tl.debug_barrier()
    return tally


@triton.jit
def add_ones(tally: tl.tensor, keys: tl.tensor) -> None:
    """Negative `keys` are left out. There must be no fewer than the program has threads."""
    ones = 1 << (8 * (keys & 3))
    if SHARED:
        operands = [tally + (keys & -4), ones, keys]
        tl.inline_asm_elementwise(_ADD, "=r,r,r,r", operands, tl.int32, False, 1)
    else:
        tl.atomic_add(tally + (keys >> 2), ones, keys >= 0)


@triton.jit
def read_words(tally: tl.tensor) -> tl.tensor:
    tl.debug_barrier()
    if SHARED:
        at = tally + 4 * tl.arange(0, WORDS)
        words = tl.inline_asm_elementwise(
            "ld.shared.b32 $0, [$1];", "=r,r", [at], tl.int32, False, 1
        )
    else:
        words = tl.load(tally + tl.arange(0, WORDS))
    return words
