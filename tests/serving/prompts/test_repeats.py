import pytest

from serving.prompts.repeats import count_repeats

A, B = ("ls", '{"path": "a", "all": true}', "No such file"), ("ls", '{"path": "b"}', "b.txt")


def chat(rounds, ids):
    for number, calls in enumerate(rounds):
        names = [ids(number, index) for index in range(len(calls))]
        made = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, (name, arguments, _) in zip(names, calls, strict=True)
        ]
        yield {"role": "assistant", "content": f"Try {number}.", "tool_calls": made}
        for id, (*_, result) in zip(names, calls, strict=True):
            yield {"role": "tool", "tool_call_id": id, "content": result}


def responses(rounds, ids):
    for message in chat(rounds, ids):
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "id": "fc", "call_id": call["id"], **call["function"]}
        if id := message.get("tool_call_id"):
            yield {"type": "function_call_output", "call_id": id, "output": message["content"]}


@pytest.mark.parametrize("ids", ["call{}-{}".format, lambda *_: "same"], ids=["ids", "one id"])
@pytest.mark.parametrize("form", [chat, responses])
@pytest.mark.parametrize(
    ("rounds", "count"),
    [
        ([], 0),
        ([[A]], 1),
        ([[B], *[[A]] * 6], 6),
        ([[A], [A], [B], [A]], 1),
        ([[A], [(*A[:2], "Denied")], [A], [A]], 2),
        ([[("cat", *A[1:])], [A]], 1),
        ([[A], [("ls", '{"all":true,"path":"a"}', A[2])]], 2),
        ([[("ls", "not JSON", "")]] * 2, 2),
        ([[A, B], [B, A], [B, A]], 3),
        ([[B], [A, A]], 2),
    ],
)
def test_calls_in_a_row_with_the_same_arguments_and_result(form, ids, rounds, count):
    assert count_repeats([{"role": "user", "content": "Go"}, *form(rounds, ids)]) == count


def test_images_built_in_tools_and_deep_arguments_are_compared_too():
    def screenshots(*urls):
        parts = ([{"type": "image_url", "image_url": {"url": url}}] for url in urls)
        return [*chat([[("look", "[" * 1000 + "]" * 1000, part)] for part in parts], "{}{}".format)]

    assert [count_repeats(screenshots(*urls)) for urls in ("aba", "baa")] == [1, 2]
    searches = [{"type": "web_search_call", "action": {"query": query}} for query in "abb"]
    served = [{"type": "mcp_call", "name": "ls", "output": output} for output in "abb"]
    assert count_repeats(searches) == count_repeats(served) == 2
