"""`headwatch run`: one greedy completion over HTTP, and its report as text."""

import os
import re
import secrets
import sys
from argparse import Namespace
from typing import Any

import httpx
from pydantic import SecretStr

from pipelines.errors import UserError
from serving.cli.arguments import read_settings
from serving.cli.launch import launch, url
from serving.embedded.ports import free_ports
from serving.settings.model import KEYS, NAMES
from serving.settings.sources import load_settings

STEPS_PER_TABLE = 8
CONTROL_CHARS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def run(args: Namespace) -> None:
    if args.max_tokens < 1:
        raise UserError(f"--max-tokens cannot be {args.max_tokens}: it should be at least 1")
    if not args.prompt:
        raise UserError("--prompt is empty: give some text")
    # Bytes that the locale could not decode are read as UTF-8.
    args.prompt = args.prompt.encode(errors="surrogateescape").decode(errors="replace")
    if args.url:
        _ask_running_server(args)
    else:
        _ask_own_server(args)


def _ask_running_server(args: Namespace) -> None:
    keys = load_settings({name: getattr(args, name) for name in KEYS})
    given = [n for n in NAMES if n not in ("model", *KEYS) and getattr(args, n) is not None]
    if flags := [f"--{name.replace('_', '-')}" for name in given] + args.vllm_flags:
        raise UserError(f"{flags[0]} cannot change the server at --url: give it to `serve`")
    _show(_complete(args, args.url, keys.operator_key + keys.api_key, args.model))


def _ask_own_server(args: Namespace) -> None:
    settings = read_settings(args)
    # Free ports unless some are given, as a running server may have the default ones.
    ports = zip(("port", "metrics_port"), free_ports(2), strict=True)
    changes: dict[str, Any] = {n: port for n, port in ports if n not in settings.model_fields_set}
    changes["vllm_flags"] = ("--no-use-tqdm-on-load", *settings.vllm_flags)
    if settings.api_key and not settings.operator_key:  # only an operator key gets the report
        changes["operator_key"] = (SecretStr(secrets.token_hex()),)
    settings = settings.model_copy(update=changes)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with launch(settings):
        _show(_complete(args, url(settings.host, settings.port), settings.operator_key, None))


def _complete(args: Namespace, address: str, keys: tuple[SecretStr, ...], model: str | None) -> Any:
    """Send the prompt, with the first of `keys`. Returns the one choice, which has its report."""
    address = address if "://" in address else f"http://{address}"
    body = {"model": model, "max_tokens": args.max_tokens, "temperature": 0, "return_monitor": True}
    if args.chat:
        route, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": args.prompt}]
    else:
        route, body["prompt"] = "/v1/completions", args.prompt
    try:
        response = httpx.post(
            address.rstrip("/").removesuffix("/v1") + route,
            json=body,
            headers={"Authorization": f"Bearer {keys[0].get_secret_value()}"} if keys else None,
            timeout=httpx.Timeout(None, connect=10),
            trust_env=httpx.URL(address).host not in ("127.0.0.1", "localhost", "::1"),
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"cannot reach {address}: {error}; is `headwatch serve` running?") from None
    try:
        answer = response.json()
        if not response.is_error:
            return answer["choices"][0] | {"monitor": answer["choices"][0]["monitor"]}
        cause = answer["error"]["message"]
    except (ValueError, LookupError, TypeError):
        raise UserError(
            f"{address} answered {response.status_code} with no report; is it a Headwatch?"
        ) from None
    raise UserError(f"the request was refused: {cause}")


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
    status += ", and stopped" if report["enforced"] else ""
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
