"""`headwatch run`: one greedy completion over HTTP, and its report as text."""

import re
import sys
from argparse import Namespace
from typing import Any

from pipelines.errors import UserError
from serving.cli.connection import Connection, connect

STEPS_PER_TABLE = 8
CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def run(args: Namespace) -> None:
    if args.max_tokens < 1:
        raise UserError(f"--max-tokens cannot be {args.max_tokens}: it should be at least 1")
    if not args.prompt:
        raise UserError("--prompt is empty: give some text")
    # Bytes that the locale could not decode are read as UTF-8.
    args.prompt = args.prompt.encode(errors="surrogateescape").decode(errors="replace")
    with connect(args) as server:
        _show(_complete(args, server))


def _complete(args: Namespace, server: Connection) -> Any:
    """Send the prompt. Returns the one choice, which has its report."""
    body = {"max_tokens": args.max_tokens, "temperature": 0, "return_monitor": True}
    body["model"] = args.model if args.url else None
    if args.chat:
        route, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": args.prompt}]
    else:
        route, body["prompt"] = "/v1/completions", args.prompt
    answer = server.post(route, body)
    with server.reading("no report"):
        return answer["choices"][0] | {"monitor": answer["choices"][0]["monitor"]}


def _show(choice: Any) -> None:
    report = choice["monitor"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    print(CONTROL_CHARS.sub(lambda match: ascii(match[0])[1:-1], text or ""), end="\n\n")
    windows = report["windows"]
    for window in windows:
        for head in window["heads"]:
            values = head["singular_values"]
            print(
                f"[SVD] model.layers.{head['layer']}.self_attn head={head['head']} "
                f"step={window['step']} L={window['length']} top-{len(values)} singular values: "
                f"[{', '.join(f'{value:.2f}' for value in values)}]"
            )
    if report["windows_omitted"]:
        print(f"({report['windows_omitted']} windows in between are not kept.)")
    for start in range(0, len(windows), STEPS_PER_TABLE):
        _show_ratios(windows[start : start + STEPS_PER_TABLE])
    status = report["status"] + (f": {report['reason']}" if report["reason"] else "")
    status += ", and stopped" if report["enforced"] and report["action"] == "block" else ""
    print(f"\nVerdict: {report['action']} ({status})")
    for fired in report["fired"]:
        print(
            f"  {fired['rule']} fired at step {fired['step']}: {fired['signal']} = "
            f"{fired['value']:.4g}, threshold {fired['threshold']:g}"
        )


def _show_ratios(windows: list[Any]) -> None:
    print("\nσ₁/σ₂" if "utf" in sys.stdout.encoding.lower() else "\nsigma1/sigma2", "by step")
    print("layer  head" + "".join(f"{window['step']:>9}" for window in windows) + "  trend")
    for heads in zip(*(window["heads"] for window in windows), strict=True):
        ratios = ("-" if head["ratio"] is None else f"{head['ratio']:.2f}" for head in heads)
        last = heads[-1]
        cells = "".join(f"{ratio:>9}" for ratio in ratios)
        print(f"{last['layer']:>5} {last['head']:>5}{cells}  {last['trend'] or '-'}")
