"""Speculative decoding: how many of each request's rows are final after a step.

A step computes a row for every draft token, and the next step overwrites those of the rejected
ones. Only the runner knows which those are, since the scheduler's counts run ahead.
"""

from typing import Any

import torch


class Accepted:
    """The engine's thread makes one once a step has been sampled, and does not wait for the GPU."""

    def __init__(self, runner: Any, batch: Any, stream: Any) -> None:
        """`stream` copies the rows. On the main one, the next pass would queue behind them."""
        self.requests: list[str] = batch.req_ids
        self.on_device = runner.req_states.num_computed_tokens.gpu[batch.idx_mapping]
        self.counts, self.copied = self.on_device, None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.counts = self.on_device.to("cpu", non_blocking=True)
            self.copied = torch.cuda.Event(blocking=True)
            self.copied.record(stream)

    def lengths(self) -> dict[str, int]:
        """By vLLM's request id. The follower calls this, and waits."""
        if self.copied is not None:
            self.copied.synchronize()
        return dict(zip(self.requests, self.counts.tolist(), strict=True))
