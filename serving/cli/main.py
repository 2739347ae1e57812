"""The `headwatch` command."""

import io
import os
import secrets
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from pydantic import SecretStr

from pipelines.errors import UserError
from serving.cli.arguments import parse
from serving.cli.calibrate import calibrate, check_plot, evaluate
from serving.cli.launch import INTERRUPTED, launch, on_stop, url
from serving.embedded.ports import free_ports
from serving.garbage import pause_while_importing
from serving.settings.model import KEYS, NAMES, Settings
from serving.settings.sources import load_settings


def main() -> int:
    on_stop(signal.default_int_handler)  # also as a shell's background job, which ignores Ctrl-C
    pause_while_importing()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks a character
    try:
        args = parse(sys.argv[1:])
        commands: dict[str, Callable[[Namespace], int | None]]
        commands = {"serve": serve, "run": run, "check": check, "tune-lsh": tune_lsh}
        commands |= {"calibrate": calibrate, "eval": evaluate, "analyze": analyze}
        status = commands[args.command](args)
        sys.stdout.flush()
    except UserError as error:
        print(f"headwatch: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status or 0


def serve(args: Namespace) -> None:
    settings = _settings(args)
    with launch(settings) as replicas:
        address = url(settings.host, settings.port)
        print(
            replicas.explain_rules.remote().result(),
            "Headwatch is ready.",
            f"  OpenAI API  {address}/v1",
            f"  Inspector   {address}/monitor/",
            f"  Reports     {address}/monitor/requests",
            f"  Metrics     {url(settings.host, settings.metrics_port)}/metrics",
            sep="\n",
            flush=True,
        )
        try:
            while True:
                time.sleep(0.5)  # a signal that another thread takes would not end a pause()
        except KeyboardInterrupt:
            print("Stopping...", file=sys.stderr, flush=True)


def run(args: Namespace) -> None:
    from serving.cli.run import complete, show

    if args.max_tokens < 1:
        raise UserError(f"--max-tokens cannot be {args.max_tokens}: it should be at least 1")
    if not args.prompt:
        raise UserError("--prompt is empty: give some text")
    # Bytes that the locale could not decode are read as UTF-8.
    args.prompt = args.prompt.encode(errors="surrogateescape").decode(errors="replace")
    if args.url:
        given = _given(args)
        model = given.pop("model", None)
        keys = load_settings({name: given.pop(name, None) for name in KEYS})
        if flags := [f"--{name.replace('_', '-')}" for name in given] + args.vllm_flags:
            raise UserError(f"{flags[0]} cannot change the server at --url: give it to `serve`")
        key = next(iter(keys.operator_key + keys.api_key), None)
        return show(complete(args.url, key, model, args.prompt, args.max_tokens, args.chat))
    settings = _settings(args)
    if settings.api_key and not settings.operator_key:  # which its report needs
        settings = settings.model_copy(update={"operator_key": (SecretStr(secrets.token_hex()),)})
    # Unless it is told which, it takes ports that no running server has.
    ports = dict(zip(("port", "metrics_port"), free_ports(2), strict=True))
    unset = {name: port for name, port in ports.items() if name not in settings.model_fields_set}
    flags = ("--no-use-tqdm-on-load", *settings.vllm_flags)
    settings = settings.model_copy(update={**unset, "vllm_flags": flags})
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with launch(settings):
        address = url(settings.host, settings.port)
        key = next(iter(settings.operator_key), None)
        show(complete(address, key, None, args.prompt, args.max_tokens, args.chat))


def check(args: Namespace) -> None:
    from pipelines.policy.file import load_policy

    policy = load_policy(args.policy)
    print(f"{args.policy} is valid (policy {policy.hash}).")
    allowances = ("allow_untrusted_spans", "allow_attention_biases")
    for name in ("mode", "on_unchecked", "timeout_seconds", *allowances):
        print(f"{name}: {str(getattr(policy, name)).lower()}")
    print(f"untrusted_roles: {', '.join(policy.untrusted_roles) or 'none'}")
    print(f"rules: {len(policy.rules)}", *policy.rules, sep="\n  ")


def analyze(args: Namespace) -> int:
    from serving.cli.analyze import analyze

    return analyze(args)


def tune_lsh(args: Namespace) -> None:
    check_plot(args.plot)
    from serving.cli.tune_lsh import tune

    tune(args)


def _given(args: Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in NAMES}
    return {name: value for name, value in given.items() if value is not None}


def _settings(args: Namespace) -> Settings:
    return load_settings({**_given(args), "vllm_flags": args.vllm_flags})
