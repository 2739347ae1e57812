"""The child process of `serving.capture`: runs the prompts, and writes them as a recording."""

import os
import pickle
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import torch
from tqdm import tqdm

from pipelines.batch.rerun import Rerun
from pipelines.errors import UserError
from pipelines.formats.snapshot import Segment, as_buffer, window_end
from pipelines.policy.file import load_policy
from pipelines.policy.report import DEFAULT_CLIENT, Subject
from pipelines.policy.rules import default_policy
from pipelines.recording.file import Encoder, Header, RecordedSequence, Trailer
from serving.console import progress, quiet
from serving.embedded.environment import keep_vllm_local
from serving.offline.notebook import JOB, RECORDING, REFUSAL, Prompt
from serving.prompts.repeats import count_repeats
from serving.prompts.texts import OutputText, token_texts
from serving.prompts.untrusted import Trust
from serving.settings.model import Settings
from serving.settings.profiles import check_rules, choose_profile


def record(folder: Path, settings: Settings, prompts: list[Prompt], max_tokens: int) -> None:
    # A sequence is judged only after it has ended, so enforce mode could not stop it.
    policy = load_policy(settings.policy).of(DEFAULT_CLIENT).model_copy(update={"mode": "monitor"})
    with progress(f"Checking {settings.model}"), quiet():
        from serving.engine.offline import OfflineEngine

        engine, profile = OfflineEngine(settings), choose_profile(settings)
        check_rules(settings, policy, profile, *engine.config.watched)
    tokens = [engine.tokenize(prompt, f"prompt {n}") for n, prompt in enumerate(prompts)]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rerun = Rerun(profile=profile if settings.profile else None, device=device)
    with engine:
        with progress("Loading the model"):
            engine.start()
        results = tqdm(engine.capture(tokens, max_tokens), "Capturing", len(tokens), mininterval=2)
        for n, (layout, token_ids, rows) in enumerate(results):
            prompt, name, length = prompts[n], uuid.uuid4().hex, len(tokens[n])
            marks = engine.marks(prompt, Trust(policy.untrusted_roles))
            if not settings.policy:
                policy = default_policy(profile if profile and profile.fits(layout) else None)
            header = Header(
                subject=Subject(name, name, f"capture-{n}", 0, time.time(), settings.model, None),
                prompt_length=length,
                policy=policy,
                rank=settings.rank,
                svd_method=settings.svd_method,
            )
            segments = [*_windows(name, token_ids, rows, length, settings.interval)]
            segments[0].untrusted = marks.untrusted.copy()
            if isinstance(prompt[0], dict):
                segments[0].tool_repeats = count_repeats(prompt)
            text = OutputText(engine.detokenizer, token_ids, length)
            for each in segments[1:]:
                each.text = text.between(each.start, each.length or 0)
            report, _ = rerun.judge(RecordedSequence(header, layout, segments, [], {}, marks))
            report.keep_text(length, token_texts(engine.tokenizer, token_ids))
            written = orjson.loads(orjson.dumps(report.to_json()))  # with JSON's types only
            encoder = Encoder(layout, header)
            with (folder / f"{n:09}.arrows").open("wb") as file:
                file.write(encoder.start())
                file.writelines(map(encoder.segment, segments))
                file.write(encoder.end(Trailer.of(token_ids[length:], written, marks)))


def _windows(
    name: str, token_ids: list[int], rows: torch.Tensor, prompt_length: int, interval: int
) -> Iterator[Segment]:
    start = 0
    while start < len(rows):
        end = min(window_end(start, prompt_length, interval), len(rows))
        ids, step = np.array(token_ids[start:end], np.int32), end - prompt_length + 1
        yield Segment(name, start, as_buffer(rows[start:end]), ids, step, end)
        start = end


if __name__ == "__main__":
    call_folder = Path(sys.argv[1])
    keep_vllm_local()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    (call_folder / RECORDING).mkdir()
    try:
        record(call_folder / RECORDING, *pickle.loads((call_folder / JOB).read_bytes()))
    except UserError as error:
        (call_folder / REFUSAL).write_text(str(error), "utf-8")
