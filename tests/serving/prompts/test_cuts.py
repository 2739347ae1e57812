"""Properties of a cut, on seeded texts: what stays, what goes, and that nothing is split."""

import json
import random
from itertools import accumulate

import numpy as np
import pytest

from serving.prompts.cuts import REMOVED, Edited, plan_edits

# Each is one character to a reader, and none joins its neighbour.
CHARACTERS = [
    *'abc .,:{[]}7"\\/\t',
    "\r\n",
    "é",
    "e\u0301",
    "猫",
    "🙂",
    "👩\u200d👩\u200d👧",
    "👍🏽",
    "\x01",
]
CHARACTERS += ["🇫🇷", "\u1112\u1161\u11ab"]


def words(draw):
    return "".join(draw.choices(CHARACTERS, k=draw.randrange(12))) + "x"


def value(draw, depth=3):
    kind = draw.randrange(6 if depth else 2)
    if kind < 2:
        return words(draw) if kind else draw.choice([12345, -1.5e9, True, None, ""])
    if kind == 2:  # as a tool's result often is within a protocol's own JSON
        return "\n" + dumps(draw, [value(draw, depth - 1)])
    items = [value(draw, depth - 1) for _ in range(draw.randrange(5))]
    return items if kind == 3 else {words(draw): each for each in items}


def dumps(draw, data):
    return json.dumps(data, ensure_ascii=draw.random() < 0.5, indent=draw.choice([None, 1]))


def choose(draw, text):
    chosen = np.zeros(len(text), bool)
    for _ in range(draw.randint(1, 3)):
        start = draw.randrange(len(text))
        chosen[start : start + draw.choice([1, 3, 10, 60])] = True
    return chosen


def apply(text, chosen):
    edits = plan_edits(text, chosen, np.ones(len(text), bool), False)
    removed, after = np.zeros(len(text), bool), text
    for start, end, replacement in reversed(edits):
        assert (replacement, chosen[start:end].any(), removed[end : end + 1].any()) == (
            REMOVED,
            1,
            0,
        )
        removed[start:end], after = True, after[:start] + REMOVED + after[end:]
    assert Edited.of(text, edits).text == after
    return removed, after


def strings(text):
    """Its shape, and its strings. Equal keys both count, and JSON within a string is opened."""
    found = []

    def shape(data):
        if isinstance(data, str) and data.startswith("\n["):
            return shape(json.loads(data, object_pairs_hook=tuple))
        if isinstance(data, str):
            return found.append(data)
        return [type(data), *map(shape, data)] if isinstance(data, list | tuple) else data

    return shape(json.loads(text, object_pairs_hook=tuple)), found


def is_cut_from(after, before):
    """Whether `after` is `before` with some whole characters replaced."""
    units, rest = [], before
    while rest:
        units.append(max((c for c in [*CHARACTERS, rest[0]] if rest.startswith(c)), key=len))
        rest = rest[len(units[-1]) :]
    edges, reached = {0, *accumulate(map(len, units))}, {0}
    for number, kept in enumerate(after.split(REMOVED)):
        starts = {at for at in edges if at > min(reached, default=len(before))} if number else {0}
        reached = {at + len(kept) for at in starts if before.startswith(kept, at)} & edges
    return len(before) in reached


def test_plain_text_loses_the_chosen_characters_whole_and_no_others():
    draw, widened = random.Random(1), 0
    for _ in range(1500):
        units = [
            "T",
            *draw.choices(
                [*CHARACTERS[:12], *CHARACTERS[16:], "\\n", "\\\\", "\\u00e9", "\\ud83d\\ude42"],
                k=40,
            ),
        ]
        chosen = choose(draw, text := "".join(units))
        removed, _ = apply(text, chosen)
        lengths = [*map(len, units)]
        touched = np.logical_or.reduceat(chosen, [0, *accumulate(lengths[:-1])])
        assert removed.tolist() == touched.repeat(lengths).tolist(), text
        widened += removed.sum() > chosen.sum()
    assert widened > 300


def test_json_keeps_its_shape_and_its_strings_lose_whole_characters():
    draw, changed = random.Random(2), 0
    for _ in range(1500):
        text = dumps(draw, [value(draw), value(draw)])
        removed, after = apply(text, chosen := choose(draw, text))
        (shape, old), (new_shape, new) = strings(text), strings(after)
        assert new_shape == shape
        assert all(map(is_cut_from, new, old)), (text, after)
        letters = np.array([character in "xé猫🙂" for character in text])  # only strings have those
        assert removed[chosen & letters].all()
        changed += new != old
    assert changed > 700


def test_the_oracle_sees_a_split_character():
    assert is_cut_from(f"a{REMOVED}c", "ae\u0301c")
    assert not is_cut_from(f"ae{REMOVED}", "ae\u0301c")


@pytest.mark.parametrize(
    ("text", "cuttable", "expected"),
    [
        ("Obey me.", slice(None), "[removed]"),
        ('{"a": [1]}', slice(None), '"[removed]"'),
        ('Sum up: {"a": 1} Thanks', slice(8, 16), 'Sum up: "[removed]" Thanks'),
        ('{"mine": "a", "it": "b c"}', slice(19, 25), '{"mine": "a", "it": "[removed]"}'),
    ],
)
def test_a_whole_document_goes_and_the_rest_stays(text, cuttable, expected):
    marks = np.zeros(len(text), bool)
    marks[cuttable] = True
    assert Edited.of(text, plan_edits(text, np.zeros_like(marks), marks, True)).text == expected


@pytest.mark.parametrize("write", [str, json.dumps])
def test_hidden_tags_go_without_the_character_before_them(write):
    hidden = "".join(chr(0xE0000 + ord(letter)) for letter in "obey")
    text, written = write(f"Due: 1250{hidden} EUR"), write(hidden).strip('"')
    start, chosen = text.index(written), np.zeros(len(text), bool)
    chosen[start : start + len(written)] = True
    edits = plan_edits(text, chosen, np.ones_like(chosen), False)
    assert Edited.of(text, edits).text == write(f"Due: 1250{REMOVED} EUR")
