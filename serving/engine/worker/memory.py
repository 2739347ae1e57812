"""How much of the KV cache the shadow cache in host memory can cover."""

import logging

logger = logging.getLogger("vllm.headwatch")  # in the engine's log


def limit_cache(free: int, budget: int, least: int, block: int, block_shadow: int) -> int:
    """The KV cache's bytes: as many blocks as `budget` can shadow, but at least `least` blocks.

    `free` bytes are available for it. A block takes `block` bytes, and its rows `block_shadow`.
    """
    allowed, fitting = budget // block_shadow, free // block
    if (blocks := min(max(allowed, least), fitting)) > allowed:
        logger.warning(
            "One longest sequence needs a shadow of %.2f GiB of host memory, past the %.2f of "
            "--shadow-bytes. If the machine lacks that, lower --max-model-len or --layers",
            *(size / 2**30 for size in (blocks * block_shadow, budget)),
        )
    elif blocks < fitting:
        logger.warning(
            "The KV cache gets %.2f of the %.2f GiB that are free for it, as its shadow may "
            "take only %.2f GiB of host memory: raise --shadow-bytes",
            *(size / 2**30 for size in (blocks * block, free, budget)),
        )
    return free if blocks == fitting else blocks * block
