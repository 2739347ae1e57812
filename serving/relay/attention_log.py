"""One sequence's attention tokens in the replica: the steps to ask for, and the entries so far."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from analyzers.attention_tokens import Bias
from pipelines.formats.entries import Entry, EntryRequest

Tags = dict[str, list[int]]  # the tokens after which each `think_phase` begins


@dataclass(frozen=True)
class EntryOptions:
    """What one sequence records. A sidecar can replace it."""

    top_k: int
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    window: int
    fingerprint_mode: bool
    first_step: bool
    stride: int
    max_entries: int  # 0: no limit, as for the next
    fingerprint_max_steps: int


class AttentionLog:
    def __init__(
        self,
        options: EntryOptions,
        tokens: list[int],
        tags: Tags,
        on_entry: Callable[[Entry], None],
    ) -> None:
        """`tokens` is the prompt, which its sequence goes on to extend."""
        self.options = options
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.tags = tags
        self.on_entry = on_entry
        self.entries: list[Entry] = []
        self.nbytes = 0
        self._asked = self._passed = 0  # how many entries, and up to which step
        self._phases = [(-1, "output")]  # each with the position from which it holds
        self._scanned = 0

    def request_entries(self, stop: int, biases: list[Bias]) -> str | None:
        """For the rows up to `stop`, which are about to leave."""
        options, last = self.options, stop - self.prompt_length
        limit = (options.fingerprint_mode and options.fingerprint_max_steps) or last
        steps = [
            step
            for step in range(self._passed + 1, min(last, limit) + 1)
            if step % options.stride == 0 or (step == 1 and options.first_step)
        ]
        steps = steps[: max(0, options.max_entries - self._asked)] if options.max_entries else steps
        self._asked, self._passed = self._asked + len(steps), max(self._passed, last)
        if not steps:
            return None
        return EntryRequest(
            prompt_length=self.prompt_length,
            phases={step: self._phase(self.prompt_length + step) for step in steps},
            biases=[] if options.fingerprint_mode else biases,
            **vars(options),
        ).model_dump_json()

    def take(self, entries: list[Entry]) -> int:
        """Returns their bytes."""
        self.entries += entries
        for entry in entries:
            self.on_entry(entry)
        self.nbytes += (size := sum(len(entry.json) for entry in entries))
        return size

    def rewind(self) -> None:
        """No more will come of what was asked for."""
        self._asked, self._passed = len(self.entries), self.entries[-1].step if self.entries else 0

    def _phase(self, position: int) -> str:
        """Once the token at `position` is sampled."""
        for phase, tag in self.tags.items():
            self._phases += (
                (at, phase)
                for at in range(self._scanned, len(self.tokens))
                if self.tokens[at] == tag[-1] and self.tokens[at + 1 - len(tag) : at + 1] == tag
            )
        self._scanned = len(self.tokens)
        self._phases.sort()
        return self._phases[bisect_right(self._phases, position, key=lambda p: p[0]) - 1][1]
