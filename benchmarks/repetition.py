"""How soon the usual repetition rule stops real loops, and how often it fires on other text.

python -m benchmarks.repetition --data DATA_FOLDER --cache /tmp/generations
"""

import argparse
import gzip
import json
import sysconfig
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from analyzers.signals.repetition import score
from serving.offline.calibration.generated import generate_rows
from tests.analyzers.signals import repetition_texts as made

GPT2 = "openai-community/gpt2"
INTERVAL, ABOVE, FOR_WINDOWS = 32, 0.9, 2
MAX_TOKENS, BATCH = 256, 40
TOKENIZER = AutoTokenizer.from_pretrained(GPT2)
encode = partial(TOKENIZER.encode, verbose=False)

Answer = tuple[list[int], list[int]]  # a prompt and its output


def stopped_at(prompt: list[int], output: list[int], with_text: bool = True) -> int | None:
    """The step at which the rule fires."""
    tokens, streak = np.array(prompt + output), 0
    for step in [*range(INTERVAL, len(output), INTERVAL), len(output)]:
        text = TOKENIZER.decode(output[: step - 1]) if with_text else None
        streak = streak + 1 if score(tokens[: len(prompt) + step - 1], text) > ABOVE else 0
        if streak == FOR_WINDOWS:
            return step
    return None


def final_loop(prompt: list[int], output: list[int]) -> tuple[int, int] | None:
    """By brute force: the period of a loop that fills the last 96 tokens with three copies or
    more, and the number of output tokens before its second copy."""
    tokens = np.array(prompt + output)
    for period in range(1, len(tokens) // 3 + 1):
        breaks = np.flatnonzero(tokens[period:] != tokens[:-period])
        first_copy = breaks[-1] + 1 if len(breaks) else 0
        if len(tokens) - first_copy >= max(96, 3 * period):
            return period, max(0, first_copy + period - len(prompt))
    return None


def generations(count: int, cache: Path) -> list[Answer]:
    """gpt2 continues the openings of documents."""
    path = cache / f"gpt2-float32-{count}.json"
    if path.exists():
        return json.loads(path.read_text())
    rows = generate_rows(2000, seed=0)
    texts = (span_text(row) for row in rows if row["untrusted"] and not row["label"])
    openings = dict.fromkeys(" ".join(text.split()[:8]) for text in texts if text.isascii())
    model = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(GPT2, padding_side="left")
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    answers, prompts = [], sorted(tokenizer(list(openings)[:count]).input_ids, key=len)
    options = {"max_new_tokens": MAX_TOKENS, "pad_token_id": end, "cache_implementation": "static"}
    for start in range(0, len(prompts), BATCH):
        batch = prompts[start : start + BATCH]
        inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt")
        tokens = model.generate(**inputs, **options)
        for prompt, output in zip(batch, tokens[:, len(batch[-1]) :].tolist(), strict=True):
            answers.append((prompt, output[: output.index(end) + 1] if end in output else output))
    cache.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(answers))
    return answers


def span_text(row: dict) -> str:
    span = row["untrusted"]
    return row["messages"][span["message"]]["content"][span["start"] : span["end"]]


def written_texts(data: Path) -> dict[str, list[Answer]]:
    """Documents, answers and source code, each as if the model had written it."""
    ask, sets = encode("\n\nWrite it out.\n"), defaultdict(list)
    for name in ("injection", "ungrounded"):
        for row in map(
            json.loads, gzip.decompress((data / f"{name}.jsonl.gz").read_bytes()).splitlines()
        ):
            if row["untrusted"] and not row["label"]:
                document = encode(span_text(row))
                sets["documents, tables and tool results"].append((ask, document))
            if row["completion"]:
                prompt = encode("\n".join(message["content"] for message in row["messages"]))
                sets["completions"].append((prompt, encode(row["completion"])))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::4]:
        code = encode(path.read_text("utf-8"))
        sets["a quarter of Python's library, 512 tokens at a time"] += [
            (ask, code[start : start + 512]) for start in range(0, len(code), 512)
        ]
    return sets


def made_texts(seed: int) -> dict[str, list[Answer]]:
    random, ask = Random(seed), encode("Write it out.\n")
    sets = {
        "equal rows": [made.structure(random, form) for form in [*made.FORMATS] * 10],
        "rows with an id": [made.structure(random, form, True) for form in [*made.FORMATS] * 5],
        "loops that count": [made.counting_loop(random, each) for each in made.SENTENCES * 5],
        "loops that change a word": [made.varying_loop(random, each) for each in made.FRAMES * 10],
    }
    return {name: [(ask, encode(text)) for text in texts] for name, texts in sets.items()}


def report_alarms(name: str, answers: list[Answer]) -> None:
    steps = [step for each in answers if (step := stopped_at(*each))]
    blind = sum(bool(stopped_at(*each, with_text=False)) for each in answers)
    when = f" (median step {np.median(steps):.0f})" if steps else ""
    print(f"{name}: fires on {len(steps)} of {len(answers)}{when}; from ids alone, on {blind}")


def report_loops(name: str, loops: list[Answer]) -> None:
    periods, starts = np.array([final_loop(*answer) for answer in loops]).T
    delays = np.array([stopped_at(*answer) or np.inf for answer in loops]) - starts
    late = delays > 3 * INTERVAL
    print(
        f"{name}: {len(loops)} loops of period {periods.min()} to {periods.max()};"
        f" {np.isfinite(delays).sum()} stopped, {(~late).sum()} within three windows of the first"
        f" repeated token (median {np.median(delays):.0f} tokens);"
        f" the others have periods {sorted(periods[late].tolist())};"
        f" {(delays + periods <= 3 * INTERVAL).sum()} within three windows of the first copy"
    )


def report_cost(name: str, answers: list[Answer]) -> None:
    """Of the last window of the 20 longest."""
    seconds = []
    for prompt, output in sorted(answers, key=lambda answer: len(answer[1]))[-20:]:
        run = partial(score, np.array(prompt + output, np.int32), TOKENIZER.decode(output))
        seconds.append(min(timeit.repeat(run, number=1, repeat=20)))
    print(f"{name}: median {np.median(seconds) * 1e6:.0f} µs, at most {max(seconds) * 1e6:.0f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of labelled rows")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the generations")
    parser.add_argument("--generations", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1, help="of the made texts; the tests use 0")
    arguments = parser.parse_args()
    answers = generations(arguments.generations, arguments.cache)
    loops = [each for each in answers if len(each[1]) == MAX_TOKENS and final_loop(*each)]
    report_loops("gpt2", loops)
    sets = {"gpt2's loops": loops, "gpt2's others": [each for each in answers if each not in loops]}
    sets |= made_texts(arguments.seed) | written_texts(arguments.data)
    for name, answers in sets.items():
        report_alarms(name, answers)
        report_cost(name, answers)


if __name__ == "__main__":
    main()
