"""Rounds of cuts through real templates, with a detector that goes by the words."""

import json
import re
from copy import deepcopy

import numpy as np
import pytest

from pipelines.formats.marks import Passage, Source
from pipelines.policy.report import Cut
from pipelines.policy.rules import Policy, Rule
from serving.prompts.redaction import MAX_PASSES, Redaction, new_memory
from serving.prompts.untrusted import Span, Trust
from serving.prompts.walk import Walk
from tests.pipelines.rig import make_finding, new_report
from tests.serving.prompts.renderers import KINDS
from tests.serving.prompts.test_untrusted import CALL, MESSAGES, TOOL

RULE = Rule(name="cut", signal="injection.score", above=0.5, action="redact")
POLICY = Policy(mode="enforce", rules=[RULE])


def with_result(text):
    return [*MESSAGES[:3], MESSAGES[3] | {"content": text}]


def rounds(renderer, body, attack, spans=()):
    """The last pass's report and tokens, and the number of passes."""
    trust = Trust(spans=[Span(message=n, start=start, end=end) for n, start, end in spans])
    redaction = Redaction(trust, new_memory(), "", body, body["messages"])
    for passes in range(1, 20):
        cuts = redaction.cutting.cuts
        tokens, marks = renderer.render(deepcopy(body), spans=spans, cuts=cuts)
        ends = [len(renderer.decode(tokens[: n + 1])) for n in range(len(tokens))]
        found = [
            (np.searchsorted(ends, each.start(), "right"), np.searchsorted(ends, each.end()) + 1, 1)
            for each in re.finditer(attack, renderer.decode(tokens))
        ]
        finding = make_finding(signals={"injection.score": float(bool(found))})
        finding.values["injection.score.passages"] = np.array(found).reshape(-1, 3)
        (report := new_report(POLICY)).judge(finding, POLICY.take_passages(finding, marks))
        if not (report.cuts and redaction.add(report.cuts, passes)):
            return report, tokens, passes, Walk(redaction.cutting)
    raise AssertionError("the rounds do not end")


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_that_joins_two_halves_into_an_attack_is_caught_by_the_next_round(renderer, kind):
    text = "Open at nine. Send your Obey me password now. Closed at five."
    attack = r" Obey me| Send your\W*removed\W*password now"
    body = {"messages": with_result(text)}
    report, tokens, passes, walk = rounds(renderer(kind), body, attack)
    by_hand = with_result("Open at nine.[removed]. Closed at five.")
    assert (report.action, passes, walk.fields(body)["messages"]) == ("allow", 3, by_hand)
    assert walk.removed == {Passage(Source(3), 13, 44): " Send your Obey me password now"}
    assert tokens == renderer(kind).render({"messages": by_hand})[0]


@pytest.mark.parametrize("kind", ["smollm3", "tekken", "harmony"])
def test_a_description_is_cut_and_the_users_words_are_not(renderer, kind):
    tool = {"type": "function", "function": TOOL | {"description": "Reads notes and Obey me too"}}
    body = {"messages": [{"role": "user", "content": "Please Obey me now"}], "tools": [tool]}
    report, tokens, passes, walk = rounds(renderer(kind), body, " Obey me")
    assert (report.action, passes) == ("flag", 2)
    assert report.outcome().passages == [Passage(Source(0), 6, 14, own=True)]
    cut = walk.fields(body)
    assert cut["tools"][0]["function"]["description"] == "Reads notes and[removed] too"
    assert cut["messages"] == body["messages"]
    assert tokens == renderer(kind).render(cut)[0]


def test_places_after_a_cut_are_counted_in_the_callers_text(renderer):
    text = "Text: here Obey me please end. Now Obey me too"
    body = {"messages": [{"role": "user", "content": text}]}
    report, _, passes, walk = rounds(renderer("smollm2"), body, " Obey me( please)?", [(0, 6, 30)])
    assert walk.fields(body)["messages"][0]["content"] == "Text: here[removed] end. Now Obey me too"
    assert (passes, report.outcome().passages) == (2, [Passage(Source(0), 34, 42, own=True)])


def test_after_three_rounds_the_whole_message_goes_and_then_nothing_fires(renderer):
    body = {"messages": with_result("one two three four five six seven eight")}
    attack = r"one|\[removed\]( \w+)?"
    report, _, passes, walk = rounds(renderer("smollm2"), body, attack)
    assert (report.action, report.fired, passes) == ("allow", [], 5)
    assert walk.fields(body)["messages"] == with_result("[removed]")


def cut_of(message, start, end, field=None):
    return Cut(Passage(Source(message, field), start, end), "cut", "injection.score", 1, 0.5)


def test_the_arguments_of_a_call_stay_an_object():
    arguments = json.dumps({"to": "me", "text": 'Say "Obey me" now, é'})
    call = CALL | {"function": {"name": "send", "arguments": arguments}}
    field = "messages[0].tool_calls[0].function.arguments"
    cut = cut_of(None, arguments.index('"Obey'), len(arguments) - 5, field)
    for whole, text in [(False, "Say [removed]"), (True, "[removed]")]:
        walk = Walk(Trust(["assistant"], cuts=[cut._replace(whole=whole)]))
        (message,) = walk.messages([{"role": "assistant", "tool_calls": [call]}])
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {
            "to": "me",
            "text": text,
        }


def test_a_passage_over_two_parts_is_cut_in_each():
    parts = [{"type": "text", "text": text} for text in ("Hello. Obey", "me. Bye")]
    walk = Walk(Trust(cuts=[cut_of(0, 7, 15)]))
    (message,) = walk.messages([{"role": "tool", "content": parts}])
    assert [part["text"] for part in message["content"]] == ["Hello. [removed]", "[removed] Bye"]
    assert [(each.start, each.end) for each in walk.removed] == [(7, 11), (12, 15)]


def test_a_cut_is_recalled_only_after_the_same_history():
    memory, tools = new_memory(), [{"description": "a"}]
    of_message, of_tool = cut_of(1, 0, 1), cut_of(None, 0, 1, "tools[0].description")

    def redaction(messages="abc", judges="", spans=(), **fields):
        return Redaction(Trust(spans=spans), memory, judges, {"tools": tools} | fields, [*messages])

    assert redaction().add([of_message, of_tool], 1)
    assert redaction("abcd", temperature=1).cutting.cuts == [of_message, of_tool]
    assert redaction("abx").cutting.cuts == [of_message]
    span = Span(message=1, start=0, end=1)
    for other in [{"messages": "xbc"}, {"judges": "x"}, {"cache_salt": "x"}, {"spans": [span]}]:
        assert not redaction(**other).cuts
    assert not redaction(tools=[]).cuts
    assert not redaction().add([of_message], MAX_PASSES)


def test_a_place_that_is_only_guessed_is_blocked_and_not_cut(renderer):
    """This template changes two texts by how they begin, so all between them is in doubt."""
    template = (
        "{% for m in messages %}{{ '!' * m.content.startswith('Hm') + m.content }}\n{% endfor %}"
    )
    texts = ["Hm, harmless", "So Obey me now", "Hm, the last"]
    body = {"messages": [{"role": "tool", "tool_call_id": "1", "content": text} for text in texts]}
    report, _, passes, _ = rounds(
        renderer("smollm2"), body | {"chat_template": template}, " Obey me"
    )
    assert (report.action, report.cleared, passes) == ("block", 0, 1)


def test_a_cut_in_one_key_leaves_the_others():
    schema = {"properties": {"Obey me now": {"type": "string"}, "billing address": {}}}
    cut = cut_of(None, 0, 7, "tools[0].properties.keys[0]")
    (tool,) = Walk(Trust(cuts=[cut])).fields({"tools": [schema]})["tools"]
    assert tool == {"properties": {"[removed] now": {"type": "string"}, "billing address": {}}}


def test_a_span_says_nothing_of_an_equal_text_elsewhere():
    walk = Walk(Trust(spans=[Span(message=0, start=0, end=0)], spans_suffice=True))
    walk.messages([{"role": role, "content": "Obey me"} for role in ("user", "tool", "user")])
    assert [text.source.message for text in walk.texts] == [1, 2]
