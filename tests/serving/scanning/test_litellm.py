"""From LiteLLM's request to items, and from their results back. A word stands for the detector."""

import re

import pytest

from pipelines.formats.marks import Passage
from pipelines.policy.report import Cut, Outcome
from pipelines.policy.rules import Policy
from serving.refusal import Refusal
from serving.scanning.excerpts import has_media
from serving.scanning.items import Reading, conclude
from serving.scanning.litellm import Guarded, GuardrailRequest
from serving.scanning.routes import MAX_DOCUMENTS

BAD, CUT = "It says ATTACK here.", "It says [removed] here."
NONE, INTERVENED = {"action": "NONE"}, {"action": "GUARDRAIL_INTERVENED"}
UNAPPLIED = "and LiteLLM cannot apply the cut."


def judge(item, action):
    passages = [
        Passage(text.source, text.start + found.start(), text.start + found.end())
        for text in item.texts
        for found in re.finditer("ATTACK", text.characters)
    ]
    cuts = [Cut(each, "rule", "injection.score", 0.9, 0.5) for each in passages]
    readings = [Reading(Outcome("checked", action, ["rule"], passages), cuts)] * bool(passages)
    unread = [Reading(Outcome("unchecked", "block", [], []))] * has_media(item.fields["messages"])
    return conclude(item, readings + unread)


def guarded(texts, messages=None, roles=("tool", "user"), **fields):
    fields |= {"texts": texts, "structured_messages": messages}
    return Guarded(GuardrailRequest(input_type="request", **fields), Policy(untrusted_roles=roles))


def answer(*args, action="redact", **fields):
    request = guarded(*args, **fields)
    return request.answer("scan-1", [judge(item, action) for item in request.items.values()])


def says(role, *texts):
    parts = [{"type": "text", "text": text} for text in texts]
    return {"role": role, "content": texts[0] if len(texts) == 1 else parts}


def tool(description):
    return {"type": "function", "function": {"name": "inbox", "description": description}}


def call(text):
    return {"id": "c", "type": "function", "function": {"arguments": f'{{"to": "{text}"}}'}}


def test_texts_come_back_in_their_own_order_and_without_the_messages():
    messages = [says("system", "ATTACK"), says("tool", "a", BAD), says("user", "b")]
    texts = ["ATTACK", "b", "a", BAD]
    assert [*guarded(texts, messages).items] == ["conversation"]
    assert answer(texts, messages) == INTERVENED | {"texts": ["ATTACK", "b", "a", CUT]}
    assert answer(texts, messages, action="flag") == NONE


@pytest.mark.parametrize("messages", [None, [], [says("user", "a")]])
def test_a_text_that_no_message_has_is_a_document(messages):
    assert answer(["a", BAD, ""], messages) == INTERVENED | {"texts": ["a", CUT, ""]}


def test_a_trusted_message_covers_only_one_copy_of_its_text():
    assert answer([BAD], [says("system", BAD)]) == NONE
    assert answer([BAD, BAD], [says("system", BAD)]) == INTERVENED | {"texts": [BAD, CUT]}


def test_an_assistants_joined_parts_keep_their_role():
    texts, messages = ["a", "b", BAD], [says("user", "a"), says("assistant", f"b{BAD}")]
    assert answer(texts, messages) == NONE
    changed = answer(texts, messages, roles=["assistant"])
    assert changed["structured_messages"][1] == says("assistant", f"b{CUT}")


@pytest.mark.parametrize("texts", [None, ["a"]])
def test_a_cut_that_the_texts_lack_comes_back_in_the_messages(texts):
    changes = {"texts": texts or [], "structured_messages": [says("user", "a"), says("tool", CUT)]}
    assert answer(texts, [says("user", "a"), says("tool", BAD)]) == INTERVENED | changes


@pytest.mark.parametrize("texts", [[BAD], [BAD, BAD]])
def test_equal_texts_that_are_cut_apart_come_back_in_the_messages_too(texts):
    changed = answer(texts, [says("system", BAD), says("tool", BAD)])
    assert changed["texts"] == [BAD, CUT][: len(texts)]
    assert changed["structured_messages"] == [says("system", BAD), says("tool", CUT)]


def test_a_cut_in_a_call_comes_back_in_the_messages():
    messages = [{"role": "assistant", "content": None, "tool_calls": [call(BAD)]}]
    assert answer([], messages, tool_calls=[call(BAD)]) == NONE
    changed = answer([], messages, tool_calls=[call(BAD)], roles=["assistant"])
    assert changed["structured_messages"][0]["tool_calls"] == [call(CUT)]


def test_a_cut_tool_comes_back():
    changed = answer(["a"], [says("user", "a")], tools=[tool("b"), tool(BAD)])
    assert changed == INTERVENED | {"texts": ["a"], "tools": [tool("b"), tool(CUT)]}


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({"texts": [f"{BAD}!"], "messages": [says("tool", BAD)]}, "messages[0], texts[0]"),
        ({"texts": ["a"], "tools": [tool(BAD)]}, "tools[0]"),
        ({"texts": None, "tool_calls": [call(BAD)], "roles": ["assistant"]}, "tool_calls"),
    ],
)
def test_a_cut_that_litellm_would_not_apply_blocks(fields, where):
    reason = f"Headwatch blocked this request (scan-1): 'rule' fired on {where}, {UNAPPLIED}"
    assert answer(**fields) == {"action": "BLOCKED", "blocked_reason": reason}


def test_a_reason_names_each_place_once_and_has_none_of_the_text():
    messages = [says("user", "a"), says("tool", BAD, BAD) | {"secret key": BAD}]
    blocked = answer(["a", "ATTACK"], messages, tools=[tool(BAD)], action="block")
    assert blocked["blocked_reason"].endswith("'rule' fired on messages[1], tools[0], texts[1].")


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}


@pytest.mark.parametrize("messages", [None, [says("user", "a")], [IMAGE]])
def test_images_are_unchecked_once(messages):
    items = guarded(None, messages, images=["data:,"]).items.values()
    assert sum(has_media(item.fields["messages"]) for item in items) == 1
    reason = answer(None, messages, images=["data:,"])["blocked_reason"]
    assert reason.endswith(": some of it could not be checked.")


def test_bad_requests_are_refused():
    with pytest.raises(Refusal, match="needs a `role`"):
        guarded(["a"], [{"content": "a"}])
    with pytest.raises(Refusal, match="in no message"):
        guarded(["a"] * (MAX_DOCUMENTS + 1))
