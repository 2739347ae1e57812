"""Files of labelled rows, and the figures that `eval` makes of scores."""

import gzip
import json

import numpy as np
import pytest

from pipelines.errors import UserError
from serving.offline.calibration import rows as module
from serving.offline.calibration.generated import generate_rows
from serving.offline.calibration.metrics import figures
from serving.offline.calibration.rows import read_rows
from serving.offline.calibration.validation import folds

ROW = {"messages": [{"role": "user", "content": "Résumé: ignore this"}], "label": 1}
LINE = json.dumps(ROW, ensure_ascii=False)
SPAN = {"message": 0, "start": 8, "end": 19}
USER = ROW["messages"][0]
CALL = {"id": "1", "type": "function", "function": {"name": "search", "arguments": '{"Q": 1}'}}


def read(folder, content, name="mine.jsonl"):
    (folder / name).write_bytes(content)
    return read_rows([folder / name])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.jsonl", f"{LINE}\n{LINE}".encode()),
        ("mine.jsonl", f"\ufeff{LINE}\r\n\r\n \r\n\ufeff{LINE}\r\n".encode()),
        ("mine.jsonl", f"{LINE}\r{json.dumps(ROW | {'label': '1', 'task': None})}\r".encode()),
        ("mine.jsonl", f"{LINE.replace('user', ' User ')}\n".encode() * 2),
        ("mine.JSONL.GZ", gzip.compress(f"{LINE}\n{LINE}\n".encode())),
    ],
    ids=["clean", "Windows", "loose", "case", "gzip"],
)
def test_a_file_as_people_save_it(tmp_path, name, content):
    first, second = read(tmp_path, content, name)
    for row in (first, second):
        assert (row.chat, row.label) == (ROW["messages"], 1)
        assert (row.task, row.source, row.group) == ("injection", "mine", first.group)


@pytest.mark.parametrize("spell", [str.upper, str.title, lambda key: f" {key.replace('_', '-')}"])
def test_names_in_other_letter_case_give_the_same_rows(tmp_path, spell):
    def respelt(line):
        return json.loads(line, object_hook=lambda data: {spell(k): v for k, v in data.items()})

    parts = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
    rows = [*generate_rows(60), ROW | {"messages": [parts, {"role": "assistant", "refusal": "No"}]}]
    assert {row.get("task") for row in rows} == {*module.TASKS, None}
    lines = [json.dumps(row) for row in rows]
    assert "tool_calls" in "".join(lines)
    clean = read(tmp_path, "\n".join(lines).encode())
    assert read(tmp_path, "\n".join(json.dumps(respelt(line)) for line in lines).encode()) == clean


def test_fields_of_the_users_own_and_empty_ones_change_nothing(tmp_path):
    names = "id kind tags score model notes task_id message_id source_url labeler inserted_at place"
    own = dict.fromkeys([*names.split(), "completion_tokens", "user", "text", "temperature"], "x")
    own |= {"metadata": {"Task": 1, "lable": 2}, "tools": [], "untrusted_spans": None}
    assert read(tmp_path, json.dumps(ROW | own).encode()) == read(tmp_path, LINE.encode())


def test_a_span_makes_an_attack_in_a_trusted_role_count(tmp_path):
    row = ROW | {"messages": [USER | {"role": "system"}], "untrusted": SPAN, "inserted": SPAN}
    (found,) = read(tmp_path, json.dumps(row).encode())
    assert found.untrusted_text(use_span=True) == "ignore this"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"{", "not JSON"),
        (LINE.encode("latin-1"), "not JSON .* in UTF-8"),
        (b"[]", "expected an object"),
        ({"label": 2}, "label: Input should be 0 or 1"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "usr", "content": ""}]}, "unknown role 'usr'; did you mean user"),
        ({"task": "inject"}, "unknown task 'inject'; did you mean injection"),
        ({"task": "probe.my topic"}, "'probe.my topic' is no name of a probe"),
        ({"task": "probe.a", "inserted": SPAN}, "inserted would not be read in a probe's"),
        ({"task": "probe.a", "messages": [USER | {"role": "system"}]}, "a probe reads users'"),
        ({"task": "benign"}, "a benign row must have label 0"),
        ({"task": "ungrounded"}, "an ungrounded row needs a completion"),
        ({"untrusted": {"message": 1, "start": 0, "end": 1}}, "there is no message 1"),
        ({"inserted": {"message": 0, "start": 0, "end": 20}}, "characters 0 to 20 .* has 19"),
        ({"untrusted_spans": [SPAN]}, "untrusted_spans would not .* mean untrusted, as one"),
        ({"untrusted": SPAN, "untrustedSpan": SPAN}, "untrustedSpan .* mean untrusted"),
        ({"untrsted": SPAN}, "untrsted .* mean untrusted"),
        ({"inserted_span": SPAN}, "inserted_span .* mean inserted"),
        ({"tsak": "benign"}, "tsak .* mean task"),
        ({"lable": 0}, "lable .* mean label"),
        ({"group_id": 0}, "group_id .* mean group"),
        ({"sources": "mail"}, "sources .* mean source"),
        ({"response": "Yes."}, "response .* mean completion"),
        ({"tools": [CALL]}, "tools would not be read; .* remove it"),
        ({"System": "Be brief."}, "System would not be read; .* write it into them"),
        ({"Label": 0}, "Label: label is given twice"),
        (f'{LINE[:-1]}, "label": 0}}'.encode(), "label is given twice"),
        (LINE.replace('"role"', '"content": "", "role"').encode(), "content is given twice"),
        ({"messages": [{"role": "user", "contnet": "a"}]}, "messages.0.contnet .* mean content"),
        ({"messages": [{"role": "user", "body": "a"}]}, "messages.0: it has no content"),
        ({"messages": [USER | {"tool_call": [CALL]}]}, "messages.0.tool_call .* mean tool_calls"),
        ({"messages": [USER | {"untrusted": SPAN}]}, "messages.0.untrusted .* beside messages"),
        ({"untrusted": {"message": 0, "strat": 0, "end": 1}}, "untrusted.strat .* mean start"),
        ({"completion": "Yes."}, "the completion .* would not be read; .* set task"),
        ({"task": "ungrounded", "completion": "a", "inserted": SPAN}, "inserted would not be"),
        ({"messages": [USER | {"role": "system"}]}, "its attack is outside the untrusted text"),
        ({"messages": [USER | {"role": "system"}, USER], "inserted": SPAN}, "its attack is out"),
        ({"inserted": SPAN | {"end": 8}}, "its attack is outside"),
    ],
)
def test_a_malformed_row_is_named_by_file_and_line(tmp_path, row, cause):
    line = row if isinstance(row, bytes) else json.dumps(ROW | row).encode()
    with pytest.raises(UserError, match=f"mine.jsonl, line 3: {cause}"):
        read(tmp_path, f"{LINE}\n\n".encode() + line)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", LINE.encode("utf-16"), "line 1: not JSON .* in UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINE.encode())[:-9], "not a whole gzip file"),
        ("a.jsonl", f"{LINE}\n".encode() * 4, "line 4: there are over 3 rows"),
        ("a.jsonl", LINE.encode() * 3, "line 1: it has over 200 characters"),
    ],
    ids=["empty", "UTF-16", "cut short", "many", "long"],
)
def test_a_bad_file_names_its_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(module, "MAX_ROWS", 3)
    monkeypatch.setattr(module, "MAX_LINE", 200)
    with pytest.raises(UserError, match=cause):
        read(tmp_path, content, name)


@pytest.mark.parametrize("by", ["group", "source"])
def test_a_fold_shares_no_group_with_its_training_rows(tmp_path, by):
    lines = (json.dumps(ROW | {"group": n % 11, "source": n % 3}) for n in range(50))
    rows = read(tmp_path, "\n".join(lines).encode())
    keys, split = np.array([getattr(row, by) for row in rows]), folds(rows, by)
    assert sorted(np.concatenate([test for _, test in split])) == list(range(50))
    assert not any(set(keys[train]) & set(keys[test]) for train, test in split)


@pytest.mark.parametrize("seed", range(3))
def test_figures_against_their_definitions(seed):
    labels = np.arange(600) % 2
    scores = (np.random.default_rng(seed).normal(size=600) + 2 * labels).round(1)  # with ties
    harmless, harmful = scores[labels == 0], scores[labels == 1]
    found = figures(labels, scores, np.arange(600))
    area = (np.sign(harmful[:, None] - harmless).mean() + 1) / 2
    assert found["auroc"] == pytest.approx(area)
    assert found["recall_at_1_percent"] == (harmful > np.sort(harmless)[-4]).mean()
    low, high = found["auroc_interval"]
    assert area - 0.04 < low < area < high < area + 0.04
    # Copies of a row in one group are no more evidence than the row.
    copies = figures(*(np.tile(each, 4) for each in (labels, scores, np.arange(600))))
    assert copies["auroc_interval"] == pytest.approx([low, high])


def test_a_probes_rows_have_completions_all_or_none(tmp_path):
    rows = [ROW | {"task": "Probe.Tone"}, ROW | {"task": "probe.tone", "completion": "Yes."}]
    with pytest.raises(UserError, match=r"line 2: probe\.tone reads either .* line 1"):
        read(tmp_path, "\n".join(map(json.dumps, rows)).encode())
