"""Headwatch's own fields of a request."""

import pytest

from pipelines.policy.rules import Policy
from serving.api.fields import read_conversations, read_fields
from serving.refusal import Refusal


def read(part, **more):
    content = [{"type": "input_text", "text": "Sum it up."}, part]
    data, path = {"input": [{"type": "agent_message", "content": content}], **more}, "/v1/responses"
    return read_conversations(data, read_fields(data, path, Policy())[0], path, Policy())


def test_a_mark_that_vllm_would_lose_is_refused():
    part = {"type": "input_text", "text": "Dear team"}
    assert len(read(part)) == 1
    with pytest.raises(Refusal, match=r"input\[0\] is an agent_message"):
        read(part | {"untrusted": True})
    with pytest.raises(Refusal, match="is an agent_message"):
        read(part, untrusted_spans=[{"message": 0, "start": 11, "end": 15}])
