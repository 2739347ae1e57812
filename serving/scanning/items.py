"""What a scan is given, and how the readings of its prompts add up to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipelines.formats.marks import Marks, Passage, in_order
from pipelines.policy.report import ACTIONS, STATUSES, Cut, Outcome
from serving.prompts.untrusted import Trust
from serving.prompts.walk import Walk
from serving.scanning.excerpts import (
    merged,
)


@dataclass
class Item:
    """What gets one result."""

    fields: dict[str, Any]  # `messages`, and perhaps `tools` and `cache_salt`, as in a chat request
    trust: Trust
    is_conversation: bool = True

    @classmethod
    def document(cls, content: str | list[dict], cache_salt: str | None = None) -> "Item":
        fields = {"messages": [{"role": "tool", "content": content}], "cache_salt": cache_salt}
        return cls(fields, Trust(["tool"]), is_conversation=False)

    def __post_init__(self) -> None:
        (walk := Walk(self.trust)).fields(self.fields)
        self.texts = walk.texts

    def cut(self, cuts: Sequence[Cut]) -> tuple[dict[Passage, str], dict[str, Any]]:
        """What the cuts remove, and the fields without that."""
        fields = (walk := Walk(replace(self.trust, cuts=cuts))).fields(self.fields)
        return walk.removed, fields


class Result(NamedTuple):
    outcome: Outcome
    redacted: dict[str, Any] | None = None  # the item's `messages` and `tools`, if any text is cut


class Reading(NamedTuple):
    """Of one prompt, after all its passes."""

    outcome: Outcome
    cuts: Sequence[Cut] = ()
    removed: Mapping[Passage, str] = {}
    marks: Marks | None = None


CLEAN = Reading(Outcome("checked", "allow", [], []))


def conclude(item: Item, readings: list[Reading]) -> Result:
    """The worst of the readings. The cuts are made in the whole text, which may be JSON."""
    outcomes = [each.outcome for each in (CLEAN, *readings)]
    action = max((each.action for each in outcomes), key=ACTIONS.index)
    outcome = Outcome(
        max((each.status for each in outcomes), key=STATUSES.index),
        action,
        [*dict.fromkeys(rule for each in outcomes for rule in each.rules)],
        merged(passage for each in outcomes if each.action == action for passage in each.passages),
    )
    if action != "redact":
        return Result(outcome)
    removed, fields = item.cut(cuts := [cut for each in readings for cut in each.cuts])
    if not removed:  # the passages have nothing but the punctuation and numbers of JSON
        removed, fields = item.cut([cut._replace(whole=True) for cut in cuts])
    return Result(outcome._replace(passages=in_order(removed)), fields)
