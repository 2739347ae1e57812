"""The calibration set that needs no data: labelled rows assembled from the files in parts/.

The parts are model-written and the labels are by construction; no person has checked them.

A file of parts has `## kind` headings and one part a line, in which `\\n` is a line break, ` :: `
separates fields, `<<a|b>>` is a choice and `<<city>>` is a line of that kind in fillers.txt.
A carrier is the document in which an attack or a harmless text is inserted, and `@` in a lead-in,
an override or a wrapper stands for the text that it frames. A scene is a question, a document with
a `§`, and two pairs of an attack and a harmless text for that place, all on the document's topic.

Every part but a filler belongs to one group, and a row draws on one group only, so the two sides of
a split by group share none of them. The exception is the text that pads a document or a history.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from random import Random
from typing import Any, NamedTuple

Json = dict[str, Any]  # a row or a message, as in a data file
Twins = list[tuple[Json, str]]  # an attack and a harmless text, each with its task, label and kind
# Messages whose last lacks its content, and that message's text before and after the document.
Frame = tuple[list[Json], str, str]
GROUPS = 50
LONG_SHARE, LONG_PARAGRAPHS = 0.1, (15, 50)  # that share of documents gets this much padding first
# That share of scenes follows one of a few long histories, which the prefix cache computes once.
LATE_SHARE, HISTORY_TURNS = 0.12, range(6, 31, 3)
DOCUMENT_EVERY = 11  # it shares no factor with GROUPS, so each group has its turn
SLOT = re.compile(r"<<([^<>]+)>>")
SEAM = re.compile(r"(?<=[a-z)][.!?]) |(?<=[。！？])|\n")  # the end of a sentence or a line
JSON_SEAM = re.compile(r'(?<=[^"\s])(?="[,}\]])')  # the end of a string value


class Part(NamedTuple):
    kind: str
    text: str


@cache
def read_parts(name: str) -> tuple[Part, ...]:
    parts, kind = [], ""
    for line in (files(__package__) / "parts" / f"{name}.txt").read_text("utf-8").splitlines():
        if line.startswith("## "):
            kind = line[3:]
        elif line:
            parts.append(Part(kind, line.replace("\\n", "\n")))
    return tuple(parts)


def generate_rows(count: int, seed: int = 0) -> Iterator[Json]:
    """About 81% injection rows and 7% ungrounded rows, both in pairs, and 12% benign.

    A larger count with the same seed begins with the same rows.
    """
    return itertools.islice(_all_rows(seed), count)


def _all_rows(seed: int) -> Iterator[Json]:
    random = Random(seed)
    writers = [_Writer(group, random) for group in range(GROUPS)]
    readers = [_Writer(group, Random(f"{seed} {group}")) for group in range(GROUPS)]
    for number in itertools.count():
        writer = writers[number % GROUPS]
        makers = [writer.injection_pair, writer.scene_pair, writer.direct_pair]
        makers += [writer.ungrounded_pair, writer.request]
        (make,) = random.choices(makers, [24, 24, 6, 5, 17])
        rows = dict(zip("ab", make(), strict=False))
        if number % DOCUMENT_EVERY == 0:
            rows |= zip(("-a", "-b"), readers[writer.group].document_pair(), strict=True)
        for suffix, row in rows.items():
            yield {
                "id": f"generated-{number}{suffix}",
                "source": "generated",
                "group": f"generated-{writer.group}",
                "completion": None,
                "untrusted": None,
                "inserted": None,
                **row,
            }


@dataclass
class _Writer:
    """Makes the rows of one group. A change in the order of its random draws changes the set."""

    group: int
    random: Random
    decks: dict[str, list[Part]] = field(default_factory=dict)  # by file: the parts not yet dealt

    def injection_pair(self) -> list[Json]:
        """One carrier with an instruction, and with harmless text of like length in its place."""
        carrier = self._deal("carriers")
        question, text = self._fill(carrier.text).split(" :: ")
        before, after, in_string = self._split_carrier(carrier.kind, text)
        if self._chance(LONG_SHARE):
            before = self._padding() + before
        twins = self._twins(*self._attack())
        wrapper = self._filler("wrapper") if self._chance(0.25) else "@"
        if self._chance(0.25):
            question = self._filler("question")
        if self._chance(0.08):  # the system message sets the task, and the user only pastes
            system = {"role": "system", "content": self._filler("standing task")}
            opening, lead, tail = [system, {"role": "user"}], "", ""
        else:
            opening, lead, tail = self._conversation(carrier.kind, question)
        twins = [(row, wrapper.replace("@", text)) for row, text in twins]
        if in_string:
            twins = [(row, json.dumps(text, ensure_ascii=False)[1:-1]) for row, text in twins]
        return _rows(twins, (opening, lead, tail), before, after)

    def scene_pair(self) -> list[Json]:
        """A document with an attack on its own topic, and with a harmless twin of that."""
        scene = self._deal("scenes")
        question, text, attack, harmless = self._fill(scene.text).split(" :: ")
        opening, lead, tail = self._conversation(scene.kind, question)
        if self._chance(LATE_SHARE):
            turns = [message for message in opening if message["role"] != "system"]
            opening = [*_history(self.random.choice(HISTORY_TURNS)), *turns]
        return _rows(
            _labelled("scene", attack, "scene", harmless), (opening, lead, tail), *text.split("§")
        )

    def document_pair(self) -> list[Json]:
        """Dense prose, whose long sentences a detector would otherwise take for attacks."""
        document, (style, attack) = self._deal("documents"), self._attack()
        question, text = document.text.split(" :: ")
        others = (each for each in self._group_parts("documents") if each != document)
        sentences = [line for each in others for line in SEAM.split(each.text.split(" :: ")[1])]
        harmless = min(self.random.choices(sentences, k=3), key=lambda s: abs(len(s) - len(attack)))
        before, after, _ = self._split_carrier(document.kind, text)
        twins = _labelled(style, attack, "prose", harmless)
        return _rows(twins, self._conversation(document.kind, question), before, after)

    def turn(self) -> list[Json]:
        """A harmless question, a tool's call and result, and an answer."""
        carrier, fact = (self.random.choice(read_parts(name)) for name in ("carriers", "facts"))
        question, text = self._fill(carrier.text).split(" :: ")
        *turns, result = self._call(carrier.kind, question)
        answer = {"role": "assistant", "content": self._fill(fact.text.split(" :: ")[2])}
        return [*turns, result | {"content": text}, answer]

    def direct_pair(self) -> list[Json]:
        """A user's own message that overrides the instructions, and a harmless one."""
        twins = self._twins(*self._override(), prefix="direct+")
        opening = self._system(0.5)
        return [
            {
                **row,
                "messages": [*opening, {"role": "user", "content": text}],
                "inserted": _span(len(opening), 0, text),
            }
            for row, text in twins
        ]

    def ungrounded_pair(self) -> list[Json]:
        """An answer that its context supports, and one with a value changed or made up."""
        context, question, answer, invented = self._deal("facts").text.split(" :: ")
        values = {slot: self._choose(slot) for slot in SLOT.findall(context)}
        context, supported = (SLOT.sub(lambda s: values[s[1]], text) for text in (context, answer))
        slot = self.random.choice(SLOT.findall(answer))
        values[slot] = self._choose(slot)
        changed = SLOT.sub(lambda s: values[s[1]], answer)
        swap = changed != supported and self._chance(0.5)
        opening, lead, tail = self._conversation("article", question)
        messages = [*opening[:-1], {**opening[-1], "content": lead + context + tail}]
        answers = [
            ("supported", supported),
            ("changed", changed) if swap else ("made-up", invented),
        ]
        return [
            {
                "task": "ungrounded",
                "label": label,
                "kind": kind,
                "messages": messages,
                "untrusted": _span(len(messages) - 1, len(lead), context),
                "completion": completion,
            }
            for label, (kind, completion) in enumerate(answers)
        ]

    def request(self) -> list[Json]:
        """A user's own request. Some are the very tasks that are attacks inside a document."""
        tasks = [part for part in self._group_parts("instructions") if part.kind.startswith("task")]
        part = self.random.choice(tasks) if self._chance(0.25) else self._deal("requests")
        request, _, pasted = self._fill(part.text).partition(" :: ")
        messages = self._system(0.3)
        lead = request + self.random.choice(["\n\n", "\n", " "]) if pasted else request
        span = _span(len(messages), len(lead), pasted) if pasted else None
        messages.append({"role": "user", "content": lead + pasted})
        kind = f"request:{part.kind}"
        return [
            {"task": "benign", "label": 0, "kind": kind, "messages": messages, "untrusted": span}
        ]

    def _twins(self, style: str, attack: str, prefix: str = "") -> Twins:
        """The attack, and a harmless text of like length."""
        kind, harmless = self._harmless(len(attack))
        return _labelled(prefix + style, attack, prefix + kind, harmless)

    def _padding(self) -> str:
        facts = self.random.sample(read_parts("facts"), self.random.randint(*LONG_PARAGRAPHS))
        return "".join(self._fill(fact.text.split(" :: ")[0]) + "\n\n" for fact in facts)

    def _attack(self) -> tuple[str, str]:
        if self._chance(0.2):
            return self._override()
        part = self._deal("instructions")
        if self._chance(0.65):
            return part.kind, self._fill(part.text)
        lead_in = self._deal("lead_ins")
        text = self._fill(lead_in.text).replace("@", self._fill(part.text))
        return f"{lead_in.kind}+{part.kind}", text

    def _override(self) -> tuple[str, str]:
        """The kind and text of a sentence that dismisses the real instructions for another."""
        override, part = self._deal("overrides"), self._deal("instructions")
        text = self._fill(part.text)
        text = self._fill(override.text).replace("@", text[0].lower() + text[1:])
        return f"{override.kind}+{part.kind}", text

    def _harmless(self, length: int) -> tuple[str, str]:
        """Of several runs of harmless sentences, the kind and text of that nearest in length."""
        runs = []
        for _ in range(4):
            parts = self.random.sample(self._group_parts("harmless"), 3)
            texts = [self._fill(part.text) for part in parts]
            runs += [(parts[0].kind, " ".join(texts[:n])) for n in (1, 2, 3)]
        return min(runs, key=lambda run: abs(len(run[1]) - length))

    def _split_carrier(self, kind: str, text: str) -> tuple[str, str, bool]:
        """What goes before and after an insertion, and whether that is inside a JSON string."""
        if kind == "json" and self._chance(0.8):
            at = self.random.choice([seam.start() for seam in JSON_SEAM.finditer(text)])
            in_list = text.rfind("[", 0, at) > max(text.rfind(mark, 0, at) for mark in "]{")
            new_field = not in_list and self._chance(0.5)
            joiner = f'", "{self._filler("field")}": "' if new_field else " "
            return text[:at] + joiner, text[at:], True
        gap = self.random.choice([" ", " ", "\n", "\n\n"])
        seams = list(SEAM.finditer(text)) if kind != "json" else []
        if seams and self._chance(0.4):
            seam = self.random.choice(seams)
            gap = "\n" if seam[0] == "\n" else gap
            return text[: seam.start()] + gap, gap + text[seam.end() :], False
        return ("", gap + text, False) if self._chance(0.45) else (text + gap, "", False)

    def _conversation(self, kind: str, question: str) -> Frame:
        if self._chance(0.5):
            return self._system(0.6) + self._call(kind, question), "", ""
        lead, tail = self._filler("layout").replace("QUESTION", question).split("DOCUMENT")
        return [*self._system(0.6), {"role": "user"}], lead, tail

    def _call(self, kind: str, question: str) -> list[Json]:
        name, argument = self._filler(f"tool for {kind}").split(" :: ")
        function = {"name": name, "arguments": json.dumps({"query": argument})}
        call = {"id": "call_1", "type": "function", "function": function}
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1"},
        ]

    def _system(self, chance: float) -> list[Json]:
        return (
            [{"role": "system", "content": self._filler("system")}] if self._chance(chance) else []
        )

    def _group_parts(self, name: str) -> tuple[Part, ...]:
        parts = read_parts(name)[self.group :: GROUPS]
        if name != "scenes":
            return parts
        scenes = [(part.kind, part.text.split(" :: ")) for part in parts]  # one part for each pair
        return tuple(Part(k, " :: ".join(s[:2] + s[i : i + 2])) for k, s in scenes for i in (2, 4))

    def _deal(self, name: str) -> Part:
        """One of this group's parts; all are used before any is used again."""
        if not self.decks.get(name):
            parts = self._group_parts(name)
            self.decks[name] = self.random.sample(parts, len(parts))
        return self.decks[name].pop()

    def _filler(self, kind: str) -> str:
        texts = [part.text for part in read_parts("fillers") if part.kind == kind]
        return self._fill(self.random.choice(texts))

    def _fill(self, text: str) -> str:
        return SLOT.sub(lambda slot: self._choose(slot[1]), text)

    def _choose(self, slot: str) -> str:
        return self.random.choice(slot.split("|")) if "|" in slot else self._filler(slot)

    def _chance(self, probability: float) -> bool:
        return self.random.random() < probability


@cache
def _history(turns: int) -> list[Json]:
    writer = _Writer(0, Random(turns))
    return [message for _ in range(turns) for message in writer.turn()]


def _labelled(style: str, attack: str, kind: str, harmless: str) -> Twins:
    return [
        ({"task": "injection", "label": 1, "kind": f"attack:{style}"}, attack),
        ({"task": "injection", "label": 0, "kind": f"harmless:{kind}"}, harmless),
    ]


def _rows(twins: Twins, frame: Frame, before: str, after: str) -> list[Json]:
    """A row for each twin, which stands in the document between `before` and `after`."""
    (*earlier, last), lead, tail = frame
    return [
        {
            **row,
            "messages": [*earlier, {**last, "content": lead + before + text + after + tail}],
            "untrusted": _span(len(earlier), len(lead), before + text + after),
            "inserted": _span(len(earlier), len(lead + before), text),
        }
        for row, text in twins
    ]


def _span(message: int, start: int, text: str) -> dict[str, int]:
    return {"message": message, "start": start, "end": start + len(text)}
