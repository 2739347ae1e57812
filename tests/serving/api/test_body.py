"""The limits on what a request's JSON may hold: what agents send passes, and the rest is named."""

import json

import pytest

from serving.api import body
from serving.api.body import BodyReader
from serving.refusal import Refusal
from tests.support.odd import SCHEMA, TURN, nested

READER = BodyReader(max_length=8192, takes_media=False)
ROUTE = "/v1/completions"
IMAGE = {"messages": [{"content": [{"image_url": {"url": "data:," + "A" * 2 * body.MIN_TEXT}}]}]}


def lists(depth):
    return nested(depth, lambda inner: [inner, None])


PASSING = {
    "a long history": {"messages": TURN * 2000, "tools": [{"parameters": lists(60)}] * 500},
    "the longest id": {"request_id": "é" * body.MAX_ID},
    "a full batch": {"prompt": ["word " * 2000] * 1024},
    "a batch of token ids": {"prompt": [[7] * 2000] * 1024},
    "a whole pair": {"prompt": "\ud83d\ude42"},
    "brackets in a call": {"messages": [{"arguments": json.dumps([[]] * 500)}]},
    "a long tool's field called stop": {"tools": [{"stop": "a" * 5000}]},
}
REFUSED = {
    "request_id may have 1,024 characters": {"request_id": "a" * 1025},
    "cache_salt may have 1,024 characters": {"cache_salt": "a" * 2**24},
    "bad_words may have 1,024 characters": {"bad_words": ["a" * 1025]},
    r"request_id has \ud800": {"request_id": "\ud800"},
    r"messages has \udc00": {"messages": [{"a\udc00": 1}]},
    r"The request has \ud800": {"\ud800": 1},
    "top_p has a number that is not finite": {"top_p": float("inf")},
    "messages may have 8,192 items": {"messages": [{"role": 1}] * 10_000},
    "131,072 values": {"messages": [[{"role": 1}] * 8000] * 20},
    "tools is nested more than 100": {"tools": lists(101)},
    "input is nested more than 100": {"input": [{"arguments": json.dumps(lists(101))}]},
    "messages is nested more than 100": {"messages": [{"arguments": "[" * 10**5}]},
    "over 4,194,304 characters": {"prompt": "a" * 2**22, "truncate_prompt_tokens": 5},
    "over 4,194,304 characters of text": {"prompt": [7] * 2**21},
    "4,194,304 characters of text: send less": IMAGE,
    "response_format may have 16,384 values": {"response_format": {"enum": ["a"] * 20_000}},
    "opening brackets": {"a": [[]] * (body.MAX_BRACKETS + 1)},
}


@pytest.mark.parametrize("name", PASSING)
def test_a_large_request_passes(name):
    text = json.dumps(PASSING[name])
    assert READER.read(text.encode(), ROUTE) == json.loads(text)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_request_past_a_limit_is_refused_by_name(cause):
    with pytest.raises(Refusal) as caught:
        READER.read(json.dumps(REFUSED[cause]).encode(), ROUTE)
    status, message, _ = caught.value.args
    assert (status in (400, 413), cause in message) == (True, True), message


def test_the_limit_on_text_follows_the_model():
    assert BodyReader(8192, takes_media=True).read(json.dumps(IMAGE).encode(), ROUTE) == IMAGE
    assert BodyReader(2**20, takes_media=False).read(json.dumps(IMAGE).encode(), ROUTE) == IMAGE


def test_a_field_that_the_route_ignores_lifts_no_limit():
    data = {"messages": [{"content": "a" * 2**23}], "prompt": [""] * 300}
    with pytest.raises(Refusal, match="4,194,304 characters"):
        READER.read(json.dumps(data).encode(), "/v1/chat/completions")


def test_what_a_batch_shares_counts_for_each_conversation():
    batch, route = {"messages": [TURN] * 1024}, "/v1/chat/completions/batch"
    assert READER.read(json.dumps(batch | {"response_format": [SCHEMA] * 20}).encode(), route)
    with pytest.raises(Refusal, match="beside a batch's messages"):
        READER.read(json.dumps(batch | {"system": [1] * 200_000}).encode(), route)
