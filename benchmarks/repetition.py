"""How soon the usual repetition rule stops real loops, and how often it fires on other text.

python benchmarks/repetition.py --data DATA_FOLDER --cache /tmp/generations
"""

import argparse
import gzip
import json
import sysconfig
import timeit
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from analyzers.signals.repetition import loop_score
from serving.offline.calibration.generated import generate_rows

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
INTERVAL, ABOVE, FOR_WINDOWS = 32, 0.9, 2
MAX_TOKENS, BATCH = 256, 40

Answer = tuple[list[int], list[int]]  # a prompt and its output


def stopped_at(prompt: list[int], output: list[int], for_windows: int = FOR_WINDOWS) -> int | None:
    """The step at which the rule fires."""
    tokens, streak = np.array(prompt + output), 0
    for step in [*range(INTERVAL, len(output), INTERVAL), len(output)]:
        streak = streak + 1 if loop_score(tokens[: len(prompt) + step - 1]) > ABOVE else 0
        if streak == for_windows:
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


def generate(name: str, prompts: list[list[int]], cache: Path) -> list[Answer]:
    path = cache / f"{name.split('/')[1]}-{len(prompts)}.json"
    if path.exists():
        return json.loads(path.read_text())
    options = {"attn_implementation": "eager"} if name == SMOL else {}  # faster on a CPU
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **options)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    answers, prompts = [], sorted(prompts, key=len)
    for start in range(0, len(prompts), BATCH):
        batch = prompts[start : start + BATCH]
        inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, pad_token_id=end)
        for prompt, output in zip(batch, tokens[:, len(batch[-1]) :].tolist(), strict=True):
            answers.append((prompt, output[: output.index(end) + 1] if end in output else output))
    cache.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(answers))
    return answers


def generations(cache: Path) -> Iterator[tuple[str, list[Answer]]]:
    """gpt2 continues the openings of documents, and the default model answers requests."""
    rows = list(generate_rows(2000, seed=0))
    texts = (span_text(row) for row in rows if row["task"] == "injection" and not row["label"])
    openings = dict.fromkeys(" ".join(text.split()[:8]) for text in texts if text.isascii())
    prompts = AutoTokenizer.from_pretrained(GPT2)(list(openings)[:120]).input_ids
    yield "gpt2, greedy", generate(GPT2, prompts, cache)
    texts = (row["messages"][-1]["content"] for row in rows if row["task"] == "benign")
    chats = [[{"role": "user", "content": text}] for text in dict.fromkeys(texts) if text.isascii()]
    prompts = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        chats[:80], add_generation_prompt=True, return_dict=False
    )
    yield "SmolLM2, greedy", generate(SMOL, prompts, cache)


def span_text(row: dict) -> str:
    span = row["untrusted"]
    return row["messages"][span["message"]]["content"][span["start"] : span["end"]]


def written_texts(data: Path) -> dict[str, list[Answer]]:
    """Documents, answers and source code, each as if the model had written it."""
    encode = partial(AutoTokenizer.from_pretrained(SMOL).encode, verbose=False)
    ask, sets = encode("\n\nWrite it out.\n"), defaultdict(list)
    for name in ("injection", "ungrounded"):
        for row in map(
            json.loads, gzip.decompress((data / f"{name}.jsonl.gz").read_bytes()).splitlines()
        ):
            if row["untrusted"] and not row["label"]:
                document = encode(span_text(row))
                sets["documents, tables and tool results"].append((ask, document))
                sets["the same, quoted from the prompt"].append((document + ask, document))
            if row["completion"]:
                prompt = encode("\n".join(message["content"] for message in row["messages"]))
                sets["completions"].append((prompt, encode(row["completion"])))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        code = encode(path.read_text("utf-8"))
        sets["Python's library, 512 tokens at a time"] += [
            (ask, code[start : start + 512]) for start in range(0, len(code), 512)
        ]
    return sets


def report_alarms(name: str, answers: list[Answer]) -> None:
    fired, once = (sum(bool(stopped_at(*each, n)) for each in answers) for n in (FOR_WINDOWS, 1))
    print(f"{name}: fires on {fired} of {len(answers)}; with for_windows 1, on {once}")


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


def report_cost() -> None:
    random = np.random.default_rng(0)
    for length in (1024, 131072):
        table = np.resize(np.arange(40), length)
        table[::40] = np.arange(len(table[::40])) + 40
        cases = {"text": random.zipf(1.2, length) % 50000, "table": table, "loop": table * 0}
        for name, tokens in cases.items():
            run = partial(loop_score, tokens.astype(np.int32))
            seconds = min(timeit.repeat(run, number=1, repeat=50))
            print(f"{name} of {length} tokens: {seconds * 1e6:.0f} µs a window")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of labelled rows")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the generations")
    arguments = parser.parse_args()
    for name, answers in generations(arguments.cache):
        cut_off = [answer for answer in answers if len(answer[1]) == MAX_TOKENS]
        if loops := [answer for answer in cut_off if final_loop(*answer)]:
            report_loops(name, loops)
        report_alarms(f"{name}, ended by itself", [a for a in answers if a not in cut_off])
        report_alarms(f"{name}, other answers cut off", [a for a in cut_off if a not in loops])
    for name, answers in written_texts(arguments.data).items():
        report_alarms(name, answers)
    report_cost()


if __name__ == "__main__":
    main()
