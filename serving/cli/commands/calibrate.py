"""`headwatch calibrate`: fits the detectors to a model, and writes the profile."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from pipelines.errors import UserError
from pipelines.formats.profile import load_profile, shipped_profile
from serving.cli.arguments import check_writable, read_settings
from serving.cli.commands.profile_folder import profile_to_replace, save_profile
from serving.console import progress, quiet
from serving.embedded.environment import keep_vllm_local
from serving.offline.calibration.examples import Sampler
from serving.offline.calibration.recall import describe, guarded
from serving.offline.calibration.rows import Row, read_rows
from serving.settings.model import Settings


def calibrate(args: Namespace) -> None:
    if args.since is not None:
        raise UserError("--since chooses among stored reports: add --store URL, or remove it")
    settings, rows = read_inputs(args)
    for row in rows:
        row.group = getattr(row, args.split)
    check_writable(args.out, "--out", create=True)
    asked = load_profile(settings.profile) if settings.profile else None
    replaced = profile_to_replace(args.out, args.force)
    shipped = shipped_profile(settings.model) if rows else None
    with open_sampler(settings, args.cache) as sampler:
        from serving.offline.calibration.fit import fit_profile, with_attacks

        if asked:
            sampler.check_profile(asked)
        base = next((old for old in (asked, replaced, shipped) if old and sampler.fits(old)), None)
        generated = sampler.generated_rows(args.generated)
        by_hash = {old.hash: old for old in (replaced, base) if old}  # they may be the same profile
        for key, old in by_hash.items():
            if sampler.fits(old):
                by_hash[key] = with_attacks(sampler, old, generated)
        base = by_hash[base.hash] if base and rows else None  # without rows, all is fitted anew
        profile, start = fit_profile(sampler, rows, generated, base)
    earlier = [*by_hash.values(), *filter(None, [start])]
    try:
        profile = guarded(profile, earlier, args.force)
    finally:  # if the profile is refused, its figures show why
        for line in describe(profile, earlier):
            print(line, flush=True)
    save_profile(profile, args.out)


def read_inputs(args: Namespace) -> tuple[Settings, list[Row]]:
    return read_settings(args), read_rows(args.data)


@contextmanager
def open_sampler(settings: Settings, cache: Path | None) -> Iterator[Sampler]:
    """While it is open, stdout goes to stderr, so that vLLM prints nothing among the results."""
    if cache:
        check_writable(cache, "--cache", create=True)
        cache.mkdir(parents=True, exist_ok=True)
    keep_vllm_local()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with _os_errors(), redirect_stdout(sys.stderr), TemporaryDirectory(prefix="headwatch-") as tmp:
        with progress(f"Checking {settings.model}"), quiet():
            from serving.engine.offline import OfflineEngine

            engine = OfflineEngine(settings)
        with engine:
            yield Sampler(engine, cache or Path(tmp))


@contextmanager
def _os_errors() -> Iterator[None]:
    """Shows an OSError, which most likely means a full disk, as one message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{error}; make room, or give `calibrate` another --cache") from None
