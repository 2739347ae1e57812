"""The cuts of one conversation, round by round, and a replica's memory of them for later turns."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import LRUCache

from pipelines.formats.marks import Passage
from pipelines.policy.report import Cut
from serving.prompts.untrusted import Trust

ROUNDS = 3  # of cutting passages. In any further round, whole messages go
MAX_PASSES = ROUNDS + 4  # the removal of one message can make a later one suspect
REMEMBERED_CUTS = 100_000  # which take some 60 MB
# What shapes a prompt beside its messages, or keeps it apart from an equal one.
SETTING = ["model", "cache_salt", "system", "instructions", "tools", "previous_response_id"]
SETTING += ["previous_input_messages", "chat_template_kwargs", "truncate_prompt_tokens"]
SETTING += ["truncation", "truncation_side"]

Memory = LRUCache[bytes, tuple[Cut, ...]]


def new_memory() -> Memory:
    return LRUCache(REMEMBERED_CUTS, len)


@dataclass(eq=False, repr=False)
class Redaction:
    """A cut is remembered under a hash of the conversation up to and with its message.

    Under a hash of the message alone, one caller could get a shared document cut for everyone.
    """

    trust: Trust
    memory: Memory | None  # None if nothing is to be cut
    judges: Any  # identifies the policy and the profile
    request: Mapping[str, Any]
    messages: Sequence[Any]
    cuts: dict[tuple[Passage, str, bool], Cut] = field(default_factory=dict)
    removed: dict[Passage, str] = field(default_factory=dict)  # from the latest pass's prompt
    stored: Mapping[str, np.ndarray] = field(default_factory=dict)  # see `Trust`

    def __post_init__(self) -> None:
        self.take(self.trust.cuts)
        if self.memory:
            self.take(cut for name in self._names for cut in self.memory.get(name, ()))

    @property
    def cutting(self) -> Trust:
        return replace(self.trust, stored=self.stored, cuts=[*self.cuts.values()])

    def continued(self) -> "Redaction":
        """For a prompt that vLLM makes in the middle of an answer, too late for another pass."""
        trust = replace(self.trust, spans=(), parts=(), continued=True, cuts=())
        return Redaction(trust, None, self.judges, self.request, (), stored=self.stored)

    def take(self, cuts: Iterable[Cut]) -> list[Cut]:
        """Returns those that are new."""
        keyed = {(cut.passage, cut.rule, cut.whole): cut for cut in cuts}
        new = [cut for key, cut in keyed.items() if key not in self.cuts]
        self.cuts |= keyed
        return new

    def add(self, cuts: Iterable[Cut], passes: int) -> bool:
        """Takes what a pass has found. Returns whether another pass should follow."""
        if passes >= MAX_PASSES or self.memory is None:
            return False
        found = defaultdict(list)
        for cut in self.take(cut._replace(whole=passes > ROUNDS) for cut in cuts):
            # A template can put a field anywhere, so any message may have had a part in its score.
            index = None if self.trust.excerpt else cut.passage.source.message
            found[self._names[-1 if index is None else index]].append(cut)
        for name, new in found.items():
            self.memory[name] = (*self.memory.get(name, ()), *new)[-REMEMBERED_CUTS:]
        return True

    @cached_property
    def _names(self) -> list[bytes]:
        spans, excerpt = defaultdict(list), self.trust.excerpt
        for span in self.trust.spans:
            spans[span.message].append((span.start, span.end))
        place = excerpt and (excerpt.source, excerpt.start, excerpt.marks.tobytes().hex())
        setting = self.judges, place, [self.request.get(name) for name in SETTING]
        chain, names = hashlib.sha256(json.dumps(setting).encode()), []
        for index, message in enumerate(self.messages or [None]):
            chain.update(json.dumps([message, spans.get(index)]).encode())
            names.append(chain.digest())
        return names
