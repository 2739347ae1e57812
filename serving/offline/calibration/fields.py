"""The names of a row's fields, as people spell them. None that was meant to be read is dropped."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pipelines.errors import UserError

# Each field, with the fields of the object, or of the list of objects, that it holds.
Shape = dict[str, Any]
SPAN: Shape = dict.fromkeys(("message", "start", "end"))
CALL: Shape = {"id": None, "type": None, "function": dict.fromkeys(("name", "arguments"))}
MESSAGE: Shape = dict.fromkeys(("role", "name", "tool_call_id", "reasoning", "refusal"))
MESSAGE |= {"content": dict.fromkeys(("type", "text")), "tool_calls": CALL}
ROW: Shape = dict.fromkeys(("label", "task", "source", "group", "completion"))
ROW |= {"messages": MESSAGE, "untrusted": SPAN, "inserted": SPAN}

OTHER_NAMES = {
    "untrusted": "untrusted_spans untrusted_text untrusted_range spans",
    "inserted": "inserted_spans inserted_text inserted_range insertion attack_spans",
    "completion": "completion_text response output answer reply",
    "group": "group_id group_name",
    "task": "task_type task_name detector",
    "source": "source_name",
    "content": "text",
    "reasoning": "reasoning_content",
    "tool_calls": "function_call",
}
# Of a request, these shape the prompt or what is read of it.
UNREAD = (
    "tools functions documents context system system_prompt prompt chat_template "
    "chat_template_kwargs add_generation_prompt continue_final_message untrusted_roles"
)
ROW_ONLY = ("untrusted", "inserted", "label", "completion")
UNRELATED = ("tags", "mask", "messageid")  # though they are spelt much like a field


def spelt(data: Any, shape: Shape = ROW, path: tuple[str, ...] = ()) -> Any:
    """`data` with its fields under their own names, whatever their case and separators."""
    if isinstance(data, list):
        return [spelt(item, shape, (*path, str(i))) for i, item in enumerate(data)]
    if not isinstance(data, dict):
        return data
    names, found = {_letters(name): name for name in shape}, {}
    for key, value in data.items():
        name, where = names.get(_letters(key)) or key, ".".join((*path, key))
        if name in found:
            raise UserError(f"{where}: {name} is given twice; keep one")
        if name not in shape and value not in (None, "", [], {}) and (cure := _cure(key, shape)):
            raise UserError(f"{where} would not be read; {cure}")
        found[name] = spelt(value, shape[name], (*path, name)) if shape.get(name) else value
    return found


def refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """For the keys of a JSON object, of which a parser would keep only the last."""
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise UserError(f"{key} is given twice; keep one")
        seen.add(key)


def _cure(key: str, shape: Shape) -> str | None:
    """None for a field of the user's own, such as `id`."""
    word = _letters(key)
    if word in UNRELATED:
        return None
    if shape is ROW and word in map(_letters, UNREAD.split()):
        return "a row's prompt is its messages alone, so write it into them or remove it"
    if name := _meant(word, shape):
        form = ', as one {"message", "start", "end"}' if shape[name] is SPAN else ""
        return f"did you mean {name}{form}? If not, remove it or give it another name"
    if shape is not ROW and (name := _meant(word, ROW_ONLY)):
        return f"give it as {name}, beside messages"
    return None


def _meant(word: str, names: Collection[str]) -> str | None:
    """A name with a word added, as in `task_id`, is another thing and no slip."""
    spellings = {
        spelling: name
        for name in names
        for spelling in map(_letters, (name, *OTHER_NAMES.get(name, "").split()))
        if abs(len(spelling) - len(word)) <= 1
    }
    for near in get_close_matches(word, spellings, cutoff=0.75):
        # Other names are many, and too near to ordinary words for more than a plural's leeway.
        if near == _letters(spellings[near]) or near.rstrip("s") == word.rstrip("s"):
            return spellings[near]
    return "untrusted" if "untrusted" in names and word.startswith("untrust") else None


def _letters(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).casefold()
