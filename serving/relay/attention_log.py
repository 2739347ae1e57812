"""One sequence's attention tokens in the replica: the steps to ask for, and the entries so far."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field

from analyzers.attention_tokens import Bias
from pipelines.formats.entries import Entry, EntryRequest

Tags = dict[str, list[int]]  # the tokens after which each `think_phase` begins


@dataclass(frozen=True)
class EntryOptions:
    """Which attention tokens one sequence records. A sidecar's feedback can replace these."""

    top_k: int
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    window: int
    fingerprint_mode: bool
    first_step: bool  # record step 1, whatever the stride
    stride: int
    max_entries: int  # 0 for no limit
    fingerprint_max_steps: int  # 0 for no limit


@dataclass(eq=False, repr=False)
class AttentionLog:
    options: EntryOptions
    tokens: list[int]  # the sequence's own list: the prompt at first, and the output as it comes
    tags: Tags
    on_entry: Callable[[Entry], None]
    entries: list[Entry] = field(default_factory=list)
    nbytes: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._asked = self._passed = 0  # how many entries were asked for, and up to which step
        self._phases = [(-1, "output")]  # each phase, with the position at which it begins
        self._scanned = 0  # tokens that have been searched for tags

    def request_entries(self, stop: int, biases: list[Bias]) -> str | None:
        """The `EntryRequest`, as JSON, to send with the rows up to position `stop`, if any."""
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
        """Keeps the entries, and returns their size in bytes."""
        self.entries += entries
        for entry in entries:
            self.on_entry(entry)
        self.nbytes += (size := sum(len(entry.json) for entry in entries))
        return size

    def rewind(self) -> None:
        """For a replay: the entries that have not arrived will be asked for again."""
        self._asked, self._passed = len(self.entries), self.entries[-1].step if self.entries else 0

    def _phase(self, position: int) -> str:
        """The `think_phase` once the token at `position` has been sampled."""
        for phase, tag in self.tags.items():
            self._phases += (
                (at, phase)
                for at in range(self._scanned, len(self.tokens))
                if self.tokens[at] == tag[-1] and self.tokens[at + 1 - len(tag) : at + 1] == tag
            )
        self._scanned = len(self.tokens)
        self._phases.sort()
        return self._phases[bisect_right(self._phases, position, key=lambda p: p[0]) - 1][1]
