"""The command line's grammar. It imports nothing heavy, so help and typos are answered at once."""

import argparse
import os
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NoReturn

from pydantic import ByteSize

from pipelines.errors import UserError, suggest
from serving.settings.model import DEFAULT_MODEL, KEYS, NAMES, Settings
from serving.settings.sources import ALIASES, load_settings
from serving.settings.vllm_flags import VLLM_FLAGS

GENERATED_ROWS = 4400
PLOT_TYPES = (".png", ".svg", ".pdf")
URL_HELP = "a running Headwatch to use, such as http://127.0.0.1:8000"
EPILOG = (
    "Any flag of `vllm serve`, such as --max-model-len, is passed on to vLLM. "
    "Each flag is also HEADWATCH_<NAME> in the environment."
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


class PassOn(argparse.Action):
    """Collects a flag of vLLM's, with its values, in `vllm_flags`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        values = values if isinstance(values, list) else [] if values is None else [values]
        flags = namespace.vllm_flags
        if self.nargs in ("+", "*") and option_string in flags:  # vLLM would keep only the last
            end = flags.index(option_string) + 1
            while end < len(flags) and not flags[end].startswith("-"):
                end += 1
            namespace.vllm_flags = [*flags[:end], *values, *flags[end:]]
        else:
            namespace.vllm_flags = [*flags, option_string, *values]


class Once(argparse.Action):
    """Refuses a flag that is given twice. Its second value would replace the first, not add."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) not in (None, values):
            parser.error(f"{option_string} is given twice: give it once, with all that it means")
        setattr(namespace, self.dest, values)


def parse(argv: list[str]) -> argparse.Namespace:
    # As in vLLM, --max_model_len means --max-model-len.
    argv = [re.sub(r"^--\w[\w-]*(?=[=.]|$)", lambda m: m[0].replace("_", "-"), a) for a in argv]
    parser = Parser(prog="headwatch", description="Serve a language model and watch its attention.")
    parser.add_argument("--version", action="version", version=version("headwatch"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    serve = commands.add_parser("serve", help="start the system", epilog=EPILOG)
    serve.add_argument(
        "--calibrate", action="store_true", help="first fit a profile, if the model has none"
    )
    serve.add_argument(
        "--generated",
        type=int,
        metavar="N",
        help=f"rows that --calibrate fits on (default: {GENERATED_ROWS})",
    )
    run = commands.add_parser("run", help="send one prompt and show its report", epilog=EPILOG)
    run.add_argument("--prompt", required=True, help="the text to continue")
    run.add_argument("--max-tokens", type=int, default=64, metavar="N", help="(default: 64)")
    run.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    run.add_argument("--url", help=URL_HELP)
    for command in (serve, run):
        _add_settings(command)
        _add_vllm_flags(command, argv)
    _add_scan(commands, argv)
    check = commands.add_parser("check", help="validate a policy file and print its rules")
    check.add_argument("policy", type=Path, metavar="POLICY")
    new_key = commands.add_parser("new-key", help="make a key for a client of the policy")
    new_key.add_argument("name", metavar="NAME")
    _add_calibrate_and_eval(commands, argv)
    _add_analyze(commands.add_parser("analyze", help="try a policy on a recording"))
    _add_tune_lsh(commands.add_parser("tune-lsh", help="find settings for LSH attention"))

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        word, command = unknown[0].split("=")[0], commands.choices[args.command]
        if not word.startswith("-"):
            command.error(f"unexpected argument {word!r}")
        cure = suggest(word, command._option_string_actions)
        command.error(f"unknown flag {word}" + (f" ({cure})" if cure.endswith("?") else ""))
    if args.command in ("serve", "run"):
        _find_model(args)
    if args.command == "serve":
        _check_calibration(args)
    if (getattr(args, "generated", None) or 0) < 0:
        raise UserError(f"--generated cannot be {args.generated}: it should be 0 or more")
    if "plot" in args:
        if args.plot.suffix.lower() not in PLOT_TYPES or args.plot.is_dir():
            raise UserError(f"--plot cannot be {args.plot}: name a {', '.join(PLOT_TYPES)} file")
        check_writable(args.plot.parent, "--plot")
    return args


def read_settings(args: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> Settings:
    """The settings from those flags that the command has, and from the environment."""
    flags = {name: getattr(args, name, None) for name in Settings.model_fields}
    return load_settings(flags, environ)


def check_writable(folder: Path, flag: str, create: bool = False) -> None:
    """Fail before the long work, not after. With `create`, the folder need not exist yet."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        TemporaryFile(dir=nearest if create else folder).close()
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; change {flag}") from None


def _check_calibration(args: argparse.Namespace) -> None:
    for name in ("calibrate", "generated"):
        if os.environ.get(variable := f"HEADWATCH_{name.upper()}"):
            raise UserError(f"{variable} is not read: give --{name} as a flag")
    if args.generated is not None and not args.calibrate:
        raise UserError("--generated is for --calibrate: add that, or remove it")


def _find_model(args: argparse.Namespace) -> None:
    """Set `args.model`, also in `--api-key KEY MODEL`, where argparse takes it for a second key."""
    if args.positional_model and args.model not in (None, args.positional_model):
        raise UserError(
            f"two models are given, {args.positional_model} and {args.model}: remove one"
        )
    args.model = args.model or args.positional_model
    for name in KEYS:
        groups = getattr(args, name) or []
        for group in groups:
            if not args.model and len(group) > 1 and _is_model(group[-1]):
                args.model = group.pop()
        setattr(args, name, [key for group in groups for key in group] or None)


def _is_model(word: str) -> bool:
    """A folder, a name with its owner, or a bare name such as gpt2 that has been downloaded."""
    if os.path.isdir(word) or re.fullmatch(r"[\w.-]+/[\w.-]+", word):
        return True
    from huggingface_hub.constants import HF_HUB_CACHE

    return os.path.isdir(f"{HF_HUB_CACHE}/models--{word}")


def _add_scan(commands: Any, argv: list[str]) -> None:
    epilog = (
        "The exit status is 1 if anything was found, else 2 if anything was not checked, else 0. "
        "Without --url, any flag of `vllm serve`, such as --dtype, is passed on to vLLM."
    )
    command = commands.add_parser("scan", help="look for injections in files", epilog=epilog)
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help="a text file, a folder, or - for standard input")
    add("--url", help=f"{URL_HELP} (default: start one)")
    add("--json", action="store_true", help="print a line of JSON for each file")
    add("--operator-key", metavar="KEY", help="of that server (default: HEADWATCH_OPERATOR_KEY)")
    add("--api-key", metavar="KEY", help="in its place, if the server's policy has `annotate`")
    for name in ("model", "policy", "profile", "layers", "heads"):
        field = Settings.model_fields[name]
        default = f" (default: {field.default})" if field.default else ""
        add(f"--{name}", action=Once, help=f"{field.description}{default}")
    _add_vllm_flags(command, argv)


def _add_calibrate_and_eval(commands: Any, argv: list[str]) -> None:
    epilog = "Any flag of `vllm serve`, such as --dtype, is passed on to vLLM."
    data = {"type": Path, "metavar": "DATA", "help": "labelled rows, as .jsonl or .jsonl.gz"}
    fit = commands.add_parser("calibrate", help="fit the detectors to a model", epilog=epilog)
    fit.add_argument("data", nargs="*", **data)
    fit.add_argument("--out", type=Path, required=True, metavar="DIR", help="the profile's folder")
    fit.add_argument(
        "--profile",
        metavar="DIR",
        help="the weights that harmless rows refit thresholds for (default: those in --out, or "
        "the shipped ones)",
    )
    fit.add_argument(
        "--store", metavar="URL", help="refit only the thresholds, on a server's stored reports"
    )
    fit.add_argument(
        "--since", metavar="TIME", help="the first of those to use, in Unix seconds or ISO 8601"
    )
    fit.add_argument(
        "--force", action="store_true", help="write the profile even if its recall has collapsed"
    )
    fit.add_argument(
        "--split",
        choices=("group", "source"),
        default="group",
        help="what to hold out for the thresholds; source gives ones that hold better on new "
        "traffic (default: %(default)s)",
    )
    score = commands.add_parser("eval", help="score the detectors on labelled rows", epilog=epilog)
    score.add_argument("data", nargs="+", **data)
    score.add_argument("--profile", metavar="DIR", help="(default: the model's shipped one)")
    score.add_argument(
        "--split",
        action="append",
        choices=("group", "source"),
        help="in place of a profile, fit on the rows and hold out each group or source in turn; "
        "give it twice for both",
    )
    score.add_argument("--json", action="store_true", help="print JSON in place of tables")
    score.add_argument(
        "--plot", type=Path, default="roc.png", metavar="FILE", help="(default: %(default)s)"
    )
    for command in (fit, score):
        for name in ("model", "layers", "heads"):
            field = Settings.model_fields[name]
            command.add_argument(
                f"--{name}", help=f"{field.description} (default: {field.default})"
            )
        command.add_argument(
            "--generated",
            type=int,
            default=GENERATED_ROWS,
            metavar="N",
            help="rows of Headwatch's own set to fit on, beside DATA (default: %(default)s)",
        )
        command.add_argument(
            "--cache", type=Path, metavar="DIR", help="keep captured rows here for the next run"
        )
        _add_vllm_flags(command, argv)


def _add_analyze(command: argparse.ArgumentParser) -> None:
    add, recorded = command.add_argument, "(default: as recorded)"
    add("recording", metavar="DIR", help="the folder of --record, or a URI such as s3://bucket/dir")
    add("--out", required=True, metavar="DIR", help="a folder or a URI for the reports and tables")
    add("--policy", metavar="FILE", help=recorded)
    add("--profile", metavar="DIR", help="(default: the model's shipped one)")
    add("--rank", metavar="N", help=f"singular values a head {recorded}")
    add("--svd-method", metavar="NAME", help=f"gram, randomized or lanczos {recorded}")
    add("--analyzers", metavar="N", help="processes that work at once (default: 1)")
    add("--analyzer-gpus", metavar="SHARE", help="of a GPU, for each (default: 0, the CPU)")
    add("--ray-address", metavar="ADDRESS", help="a Ray cluster to use, not an embedded one")


def _add_tune_lsh(command: argparse.ArgumentParser) -> None:
    add, default = command.add_argument, "(default: %(default)s)"
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=default)
    add(
        "--text", type=Path, metavar="FILE", help="of your own (default: Python's reference manual)"
    )
    add("--tokens", type=int, default=2048, metavar="N", help=f"of it, at most {default}")
    add("--max-error", type=float, default=0.1, metavar="E", help=f"of any one layer {default}")
    add("--plot", type=Path, default="lsh.png", metavar="FILE", help=default)
    add("--json", action="store_true", help="print JSON in place of the table")


def _add_settings(command: argparse.ArgumentParser) -> None:
    for name in NAMES:
        field = Settings.model_fields[name]
        default = field.default.human_readable() if field.annotation is ByteSize else field.default
        text = f"{field.description}" + (f" (default: {default})" if default else "")
        names = [name, *(alias for alias, target in ALIASES.items() if target == name)]
        flags = [f"--{each.replace('_', '-')}" for each in names]
        if name == "tensor_parallel_size":
            flags.append("-tp")
        if name == "model":
            command.add_argument("positional_model", nargs="?", metavar="MODEL", help=text)
            text = argparse.SUPPRESS
        options: Any = {"action": "store_true" if field.annotation is bool else "store"}
        if name in KEYS:
            options = {"action": "append", "nargs": "+", "metavar": "KEY"}
        elif name in ("policy", "layers", "heads"):
            options = {"action": Once}
        command.add_argument(*flags, default=None, help=text, **options)


def _add_vllm_flags(command: argparse.ArgumentParser, argv: list[str]) -> None:
    flags = dict(VLLM_FLAGS)
    for word in argv:  # vLLM takes one key of a JSON flag as --flag.key VALUE
        name = word.split("=")[0]
        if "." in name and name.split(".")[0] in VLLM_FLAGS:
            flags[name] = None
    flags["-O"] = None  # as in -O3
    command.set_defaults(vllm_flags=[])
    for flag, nargs in flags.items():
        if flag not in command._option_string_actions:
            options: Any = {"nargs": nargs, "dest": "vllm_flags", "help": argparse.SUPPRESS}
            command.add_argument(flag, action=PassOn, **options)
