from types import SimpleNamespace

import pytest

from serving.prompts.turns import name_turn

ASK, RESULT = {"role": "user", "content": "Go."}, {"role": "tool", "content": "Done."}


def named(messages, client="a", session="", **request):
    return name_turn(client, session, SimpleNamespace(messages=messages, request=request), ())


@pytest.mark.parametrize(
    "answer",
    [[{"role": "assistant", "content": "So."}], [{"type": "reasoning"}, {"type": "function_call"}]],
)
def test_a_turn_names_the_one_that_it_continues(answer):
    second = [ASK, *answer, RESULT, RESULT]
    turns = [named(messages) for messages in ([ASK], second, [*second, *answer, ASK])]
    assert [previous for _, previous in turns] == [None, turns[0][0], turns[1][0]]
    assert len({name for name, _ in turns}) == 3


def test_clients_and_instructions_keep_conversations_apart():
    others = [named([ASK]), named([ASK], "b"), named([ASK], system="x"), named([ASK], session="s")]
    assert len({name for name, _ in others}) == 4


def test_a_session_is_one_conversation_and_a_stored_response_names_its_own():
    assert named([ASK], session="s") == named([RESULT], session="s")
    assert named([ASK], previous_response_id="resp_1")[1] == "resp_1"


def test_a_chat_can_name_no_response_and_may_hold_any_json():
    messages = [ASK | {"input": {"n": 10**30, "s": "\ud800"}}]
    chat = SimpleNamespace(messages=messages, request={"messages": [], "previous_response_id": "r"})
    name, previous = name_turn("a", "", chat, ())
    assert (len(name), previous) == (32, None)
