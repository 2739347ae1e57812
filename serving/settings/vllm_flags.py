"""The flags of `vllm serve`, known without importing vLLM, which takes many seconds.

`make pin` writes vllm_flags.json again, from the installed vLLM.
"""

import json
import shlex
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipelines.errors import UserError

FILE = Path(__file__).with_name("vllm_flags.json")
# Each flag's `nargs`, as argparse has it.
VLLM_FLAGS: dict[str, int | str | None] = json.loads(FILE.read_text())
VLLM_NAMES = {flag[2:].replace("-", "_"): flag for flag in VLLM_FLAGS if flag.startswith("--")}
OPPOSITES = (  # how a switch's prefix may change to turn it off
    ("--enable-", "--disable-"),
    ("--disable-", "--enable-"),
    ("--no-", "--"),
    ("--", "--no-"),
)


def as_flags(name: str, value: Any) -> list[str]:
    """vLLM's flags for a value from the environment or from the application's arguments."""
    flag = VLLM_NAMES[name]
    if VLLM_FLAGS[flag] == 0:
        try:
            on = TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise UserError(f"{flag} cannot be {value!r}: use true or false") from None
        swapped = (flag.replace(old, new, 1) for old, new in OPPOSITES if flag.startswith(old))
        return [flag] if on else [other for other in swapped if other in VLLM_FLAGS][:1]
    if VLLM_FLAGS[flag] in ("+", "*"):
        return [flag, *map(_text, value if isinstance(value, list) else shlex.split(_text(value)))]
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
