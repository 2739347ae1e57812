"""What a policy would have done to a recording, against what happened."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pipelines.policy.report import ACTIONS


class Summary:
    def __init__(self) -> None:
        self.actions: Counter[tuple[str, str]] = Counter()  # by (recorded action, new action)
        self.rules: Counter[str] = Counter()
        self.recorded_rules: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()

    def add(self, sequence: dict[str, Any]) -> None:
        """Takes a row of the `sequences` table."""
        self.actions[sequence["recorded_action"], sequence["action"]] += 1
        self.rules.update(sequence["rules"])
        self.recorded_rules.update(sequence["recorded_rules"])
        if reason := sequence["reason"]:
            why = "stopped when recorded" if _was_stopped(sequence) else reason
            self.notes[f"Unchecked ({why}), and judged only on the rows that there are"] += 1
        if (profile := sequence["recorded_profile"]) not in (None, sequence["profile"]):
            self.notes[f"Recorded with another profile ({profile}), which --profile can give"] += 1

    def lines(self) -> Iterator[str]:
        changed = sum(count for (then, now), count in self.actions.items() if then != now)
        yield f"Sequences: {self.actions.total()}. With another verdict than recorded: {changed}."
        yield ""
        yield _row("recorded", *(f"now {action}" for action in ACTIONS))
        for then in ACTIONS:
            yield _row(then, *(self.actions[then, now] for now in ACTIONS))
        if names := sorted(self.rules | self.recorded_rules):
            yield ""
            yield _row("sequences by rule", "recorded", "now")
            for name in names:
                shown = name if name.isprintable() else ascii(name)
                yield _row(shown, self.recorded_rules[name], self.rules[name])
        for note, count in self.notes.items():
            yield f"\n{note}: {count}."


def _was_stopped(sequence: dict[str, Any]) -> bool:
    """By a block, or for another pass, which only a rerun calls `cancelled`. A cut stops none."""
    superseded = sequence["reason"] == "cancelled" and not sequence["recorded_reason"]
    return sequence["recorded_enforced"] and (superseded or sequence["recorded_action"] == "block")


def _row(label: str, *cells: object) -> str:
    return f"{label:<20}" + "".join(f"{cell:>11}" for cell in cells)
