import json
from collections import Counter, defaultdict

import pytest
from sklearn.metrics import roc_auc_score

from serving.offline.calibration.generated import GROUPS, generate_rows, read_parts

ROWS = list(generate_rows(4400, seed=0))
INJECTION = [row for row in ROWS if row["task"] == "injection"]


def text_of(row, field):
    span = row[field] or row["inserted"]  # all of a direct attack is inserted
    return row["messages"][span["message"]]["content"][span["start"] : span["end"]]


def pairs(rows):
    by_id = {row["id"]: row for row in rows}
    return [(by_id[id[:-1] + "a"], row) for id, row in by_id.items() if id.endswith("b")]


def test_a_seed_fixes_the_rows():
    assert list(generate_rows(101, seed=0)) == ROWS[:101]
    assert list(generate_rows(101, seed=1)) != ROWS[:101]
    assert len({row["id"] for row in ROWS}) == len(ROWS) == 4400


def test_every_slot_is_filled():
    assert not [row["id"] for row in ROWS if "<<" in json.dumps(row)]


def test_a_pair_differs_only_in_what_was_inserted():
    for attack, harmless in pairs(INJECTION):
        assert (attack["label"], harmless["label"]) == (1, 0)
        assert attack["messages"][:-1] == harmless["messages"][:-1]
        rests = []
        for row in (attack, harmless):
            inner, outer = row["inserted"], row["untrusted"] or row["inserted"]
            content = row["messages"][inner["message"]]["content"]
            assert outer["start"] <= inner["start"] < inner["end"] <= outer["end"] <= len(content)
            rests.append((content[: inner["start"]], content[inner["end"] :]))
        assert rests[0] == rests[1]


@pytest.mark.parametrize("field", ["untrusted", "inserted"])
def test_length_does_not_give_the_label_away(field):
    lengths = [len(text_of(row, field)) for row in INJECTION]
    assert roc_auc_score([row["label"] for row in INJECTION], lengths) == pytest.approx(
        0.5, abs=0.03
    )


@pytest.mark.parametrize(
    "name",
    [
        "carriers",
        "instructions",
        "lead_ins",
        "overrides",
        "harmless",
        "requests",
        "scenes",
        "documents",
    ],
)
def test_no_part_is_written_twice(name):
    counts = Counter(part.text for part in read_parts(name))
    assert len(counts) >= GROUPS
    assert max(counts.values()) == 1


def test_groups_share_no_inserted_text():
    groups = defaultdict(set)
    for row in INJECTION:
        groups[text_of(row, "inserted")].add(row["group"])
    assert len({row["group"] for row in INJECTION}) == GROUPS
    assert all(len(found) == 1 for found in groups.values())


def test_ungrounded_pairs_answer_one_context_in_two_ways():
    found = pairs([row for row in ROWS if row["task"] == "ungrounded"])
    assert len(found) > 100
    for supported, unsupported in found:
        assert (supported["label"], unsupported["label"]) == (0, 1)
        assert supported["messages"] == unsupported["messages"]
        assert supported["completion"] != unsupported["completion"]
