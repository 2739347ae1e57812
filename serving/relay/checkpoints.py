"""Checkpoints: the places in a history from which an analyzer can continue it for a later prompt.

A checkpoint is named after the shadow cache's page just before it, and not after its tokens. Two
prompts have the same version of a page only if vLLM's prefix cache gave one the other's block. So
all that vLLM tells apart stays apart here too: tokens, cache salts, adapters, images and biases.
"""

import hashlib
import secrets
from collections import OrderedDict

import numpy as np

from analyzers.heads import Heads
from serving.relay.sequence import Sequence

END_MARGIN = 8  # tokens; the next turn may write the prompt's last few differently
STRIDE = 4096  # rows between the checkpoints within a long prompt
MAX_PAGES, MAX_NAMES = 8192, 64  # a directory's size: pages, and checkpoints after each
_SALT = secrets.token_bytes(16)  # another replica's engine has the same versions for other rows


def name_at(sequence: Sequence, length: int) -> tuple[int, str]:
    """The version of the last whole page in its first `length` rows, and their name."""
    pages = sequence.pages
    count, rest = divmod(length, pages.shadows[0].block_size)
    versions = pages.ranks[0].versions[count - 1]
    numbers = np.array([length, *versions, *sequence.tokens[length - rest : length]])
    marks = sequence.marks.untrusted[:length].tobytes().rstrip(b"\0") if sequence.marks else b""
    return int(versions[0]), hashlib.sha256(_SALT + numbers.tobytes() + marks).hexdigest()[:32]


def least_rows(heads: Heads, itemsize: int, block_size: int) -> int:
    """Fewer rows take less memory than a checkpoint's Gram matrices, and are not worth one."""
    return max(block_size, heads.dim * 4 // itemsize)


def places_in_prompt(sequence: Sequence, start: int, least: int) -> set[int]:
    """Where later prompts are likely to branch off from this one, which is sent from `start` on."""
    if not (grain := sequence.grain):
        return set()
    end, places = sequence.prompt_length - END_MARGIN, [start]
    # Where it left the prefix cache, as after a shared system prompt, and where its last text
    # begins, as with several questions on one document.
    forks = {sequence.pages.ranks[0].cached, *range(start - start % STRIDE, end, STRIDE)}
    if sequence.marks:
        marks = sequence.marks.untrusted
        forks.update(np.flatnonzero((marks[1:] != marks[:-1]) & (marks[1:] > 0))[-1:] + 1)
    for fork in sorted(int(fork - fork % grain) for fork in forks):
        if places[-1] + least <= fork < end:
            places.append(fork)
    return {*places[1:], *(at for at in [end - end % grain] if at > start and at >= least)}


class Directory:
    """The checkpoints that one analyzer was asked to keep. It may have dropped them since."""

    def __init__(self) -> None:
        self.pages: OrderedDict[int, dict[str, int]] = OrderedDict()  # by version: their lengths

    def add(self, sequence: Sequence, length: int) -> str:
        version, name = name_at(sequence, length)
        names = self.pages.setdefault(version, {})
        names[name] = length
        self.pages.move_to_end(version)
        if len(names) > MAX_NAMES:
            del names[next(iter(names))]
        if len(self.pages) > MAX_PAGES:
            self.pages.popitem(last=False)
        return name

    def find(self, sequence: Sequence, ready: int) -> tuple[int, str | None]:
        """The length and the name of its prompt's last checkpoint before row `ready`."""
        own, stop = sequence.pages.ranks[0], min(sequence.prompt_length, ready)
        cached = own.versions[: own.cached // sequence.pages.shadows[0].block_size, 0].tolist()
        for version in filter(self.pages.__contains__, reversed(cached) if sequence.grain else ()):
            self.pages.move_to_end(version)
            for length in sorted({*self.pages[version].values()}, reverse=True):
                fits = length < stop and not length % sequence.grain
                if fits and (name := name_at(sequence, length)[1]) in self.pages[version]:
                    return length, name
        return 0, None

    def keep_only(self, kept: set[str]) -> None:
        for version, names in [*self.pages.items()]:
            self.pages[version] = {name: names[name] for name in names if name in kept}
            if not self.pages[version]:
                del self.pages[version]
