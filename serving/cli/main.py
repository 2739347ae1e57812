"""The `headwatch` command: parses the flags, and calls the function of the subcommand."""

import io
import os
import signal
import sys
from pkgutil import resolve_name

from pipelines.errors import UserError
from serving.cli.arguments import parse
from serving.cli.launch import INTERRUPTED, on_stop
from serving.garbage import pause_while_importing

# Each takes the parsed flags, and may return an exit status.
COMMANDS = {
    "serve": "serving.cli.commands.serve:serve",
    "run": "serving.cli.commands.run:run",
    "scan": "serving.cli.commands.scan:scan",
    "serve --calibrate": "serving.cli.commands.first_profile:calibrate_and_serve",
    "check": "serving.cli.commands.check:check",
    "new-key": "serving.cli.commands.new_key:new_key",
    "calibrate": "serving.cli.commands.calibrate:calibrate",
    "calibrate --store": "serving.cli.commands.refit:refit",
    "eval": "serving.cli.commands.eval:evaluate",
    "analyze": "serving.cli.commands.analyze:analyze",
    "tune-lsh": "serving.cli.commands.tune_lsh:tune",
}


def main() -> int:
    on_stop(signal.default_int_handler)  # a shell's background job starts with SIGINT ignored
    pause_while_importing()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks a character
    try:
        args = parse(sys.argv[1:])
        command = args.command + " --calibrate" * getattr(args, "calibrate", False)
        command += " --store" * (command == "calibrate" and args.store is not None)
        status = resolve_name(COMMANDS[command])(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"headwatch: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`. Python's own flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status or 0
