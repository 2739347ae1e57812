"""Accepts a row's field names in any case, and refuses misspelt ones, which would go unread."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pipelines.errors import UserError

# Maps a field's name to the shape of the object or objects in it, or to None for a plain value.
Shape = dict[str, Any]
SPAN: Shape = dict.fromkeys(("message", "start", "end"))
CALL: Shape = {"id": None, "type": None, "function": dict.fromkeys(("name", "arguments"))}
MESSAGE: Shape = dict.fromkeys(("role", "name", "tool_call_id", "reasoning", "refusal"))
MESSAGE |= {"content": dict.fromkeys(("type", "text")), "tool_calls": CALL}
ROW: Shape = dict.fromkeys(("label", "task", "source", "group", "completion"))
ROW |= {"messages": MESSAGE, "untrusted": SPAN, "inserted": SPAN}

SYNONYMS = {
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
# Fields that change the prompt or its untrusted text in a request, but would not in a row.
REQUEST_ONLY = (
    "tools functions documents context system system_prompt prompt chat_template "
    "chat_template_kwargs add_generation_prompt continue_final_message untrusted_roles"
)
ROW_ONLY = ("untrusted", "inserted", "label", "completion")
UNRELATED = ("tags", "mask", "messageid")  # allowed, though they resemble `task` and `messages`


def normalize_names(data: Any, shape: Shape = ROW, path: tuple[str, ...] = ()) -> Any:
    """`data` with each known field spelt as in `shape`, whatever its case and separators were."""
    if isinstance(data, list):
        return [normalize_names(item, shape, (*path, str(i))) for i, item in enumerate(data)]
    if not isinstance(data, dict):
        return data
    names, found = {_fold(name): name for name in shape}, {}
    for key, value in data.items():
        name, where = names.get(_fold(key)) or key, ".".join((*path, key))
        if name in found:
            raise UserError(f"{where}: {name} is given twice; keep one")
        if name not in shape and value not in (None, "", [], {}) and (cure := _cure(key, shape)):
            raise UserError(f"{where} would not be read; {cure}")
        inner = shape.get(name)
        found[name] = normalize_names(value, inner, (*path, name)) if inner else value
    return found


def refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    """An `object_pairs_hook` for `json`, which would keep only the last value of a repeated key."""
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise UserError(f"{key} is given twice; keep one")
        seen.add(key)


def _cure(key: str, shape: Shape) -> str | None:
    """Advice for an unknown field that looks like a mistake. None for others, such as `id`."""
    word = _fold(key)
    if word in UNRELATED:
        return None
    if shape is ROW and word in map(_fold, REQUEST_ONLY.split()):
        return "a row's prompt is its messages alone, so write it into them or remove it"
    if name := _intended(word, shape):
        form = ', as one {"message", "start", "end"}' if shape[name] is SPAN else ""
        return f"did you mean {name}{form}? If not, remove it or give it another name"
    if shape is not ROW and (name := _intended(word, ROW_ONLY)):
        return f"give it as {name}, beside messages"
    return None


def _intended(word: str, names: Collection[str]) -> str | None:
    """Which of `names` is misspelt as `word`. A longer name, such as `task_id`, is no typo."""
    spellings = {
        spelling: name
        for name in names
        for spelling in map(_fold, (name, *SYNONYMS.get(name, "").split()))
        if abs(len(spelling) - len(word)) <= 1
    }
    for near in get_close_matches(word, spellings, cutoff=0.75):
        # Synonyms resemble many ordinary words, so they may differ only by a plural's s.
        if near == _fold(spellings[near]) or near.rstrip("s") == word.rstrip("s"):
            return spellings[near]
    return "untrusted" if "untrusted" in names and word.startswith("untrust") else None


def _fold(key: str) -> str:
    return re.sub(r"[\s_-]", "", key).casefold()
