"""`headwatch run`: one greedy completion over HTTP, and its report as text."""

import re
import sys
from typing import Any

import httpx
from pydantic import SecretStr

from pipelines.errors import UserError

STEPS_A_TABLE = 8
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def complete(
    address: str, key: SecretStr | None, model: str | None, prompt: str, tokens: int, chat: bool
) -> Any:
    """The one choice, with its report."""
    address = address if "://" in address else f"http://{address}"
    route = "/v1/chat/completions" if chat else "/v1/completions"
    body: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "return_monitor": True}
    body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    try:
        response = httpx.post(
            address.rstrip("/").removesuffix("/v1") + route,
            json=body | {"model": model},
            headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else None,
            timeout=httpx.Timeout(None, connect=10),
            trust_env=httpx.URL(address).host not in ("127.0.0.1", "localhost", "::1"),
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"cannot reach {address}: {error}; is `headwatch serve` running?") from None
    try:
        answer = response.json()
        if response.is_error:
            raise UserError(f"the request was refused: {answer['error']['message']}")
        return answer["choices"][0] | {"monitor": answer["choices"][0]["monitor"]}
    except UserError:
        raise
    except (ValueError, LookupError, TypeError):
        raise UserError(
            f"{address} answered {response.status_code} with no report; is it a Headwatch?"
        ) from None


def show(choice: Any) -> None:
    report = choice["monitor"]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    print(CONTROL.sub(lambda match: ascii(match[0])[1:-1], text or ""), end="\n\n")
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
    for start in range(0, len(windows), STEPS_A_TABLE):
        _show_ratios(windows[start : start + STEPS_A_TABLE])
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
