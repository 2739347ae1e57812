"""`serving.capture`: queries and keys from vLLM, for a script or a notebook."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipelines.errors import UserError
from pipelines.recording.file import RecordedSequence, read_recording
from serving.settings.sources import load_settings

Prompt = str | Sequence[int] | Sequence[dict[str, Any]]
JOB, REFUSAL, RECORDING = "job", "refusal", "recording"  # paths shared with the child process


def capture(
    model: str | os.PathLike[str],
    prompts: str | Sequence[Prompt],
    layers: str | int | Sequence[int] = "auto",
    max_tokens: int = 64,
    **settings: Any,
) -> list[RecordedSequence]:
    """Continue each prompt greedily: a text, a list of token ids, or a list of chat messages.

    `settings` are those of `headwatch serve`, such as `heads`, `interval`, `policy` and `dtype`.
    vLLM runs in a process of its own, which gives all of its memory back at the end.
    """
    layers = layers if isinstance(layers, str | int) else [*map(int, layers)]
    chosen = load_settings({**settings, "model": os.fspath(model), "layers": layers})
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise UserError(f"max_tokens cannot be {max_tokens!r}: it should be at least 1")
    plain = [
        _plain_prompt(prompt) for prompt in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    if not plain:
        return []
    with TemporaryDirectory(prefix="headwatch-") as name:
        folder = Path(name)
        (folder / JOB).write_bytes(pickle.dumps((chosen, plain, max_tokens)))
        # -P keeps the working folder off the path, where a user's `serving.py` would hide ours.
        command = [sys.executable, "-P", "-m", "serving.offline.capturing", name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                # Copied to sys.stderr, as a notebook does not show a child process's own output.
                while text := process.stdout.read1():  # type: ignore[union-attr]
                    print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)
            except BaseException:
                process.terminate()
                raise
        if (folder / REFUSAL).exists():
            raise UserError((folder / REFUSAL).read_text("utf-8"))
        if process.returncode:
            raise RuntimeError(f"vLLM ended with status {process.returncode}; see its output above")
        return list(read_recording(folder / RECORDING))


def _plain_prompt(prompt: Any) -> Prompt:
    """Arrays and tensors of token ids become lists."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list | tuple) and {*map(type, prompt)} in ({int}, {dict}):
        return list(prompt)
    raise UserError(
        f"a prompt cannot be {prompt!r:.60}: give a list in which each prompt is a text, a list of "
        "token ids or a list of messages"
    )
