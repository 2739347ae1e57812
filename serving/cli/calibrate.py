"""`headwatch calibrate` and `headwatch eval`. What is heavy is imported after the quick checks."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING

import orjson

from pipelines.errors import UserError
from serving.console import progress, quiet
from serving.embedded.environment import keep_vllm_local
from serving.settings.model import Settings
from serving.settings.sources import load_settings

if TYPE_CHECKING:
    from pipelines.formats.profile import Profile
    from serving.offline.calibration.examples import Sampler
    from serving.offline.calibration.rows import Row

SETTINGS = ("model", "layers", "heads", "profile")
PLOT_TYPES = (".png", ".svg", ".pdf")


def calibrate(args: Namespace) -> None:
    settings, rows = _inputs(args)
    _check_writable(args.out, "--out", create=True)
    from pipelines.formats.profile import load_profile, shipped_profile
    from serving.offline.calibration.recall import guarded

    asked = load_profile(settings.profile) if settings.profile else None
    replaced = _replaced(args.out, args.force)
    shipped = shipped_profile(settings.model) if rows else None
    with _sampler(settings, args.cache) as sampler:
        from serving.offline.calibration.fit import calibrate, with_attacks

        base = _fitting(sampler, [asked] if asked else [replaced, shipped], required=bool(asked))
        ours = _generated(sampler, args.generated)
        known = {old.hash: old for old in (replaced, base) if old}  # often one and the same
        for name, old in known.items():
            if _fitting(sampler, [old], required=False):
                known[name] = with_attacks(sampler, old, ours)
        profile, start = calibrate(sampler, rows, ours, known[base.hash] if base and rows else None)
    earlier = [*known.values(), *filter(None, [start])]
    try:
        profile = guarded(profile, earlier, args.force)
        with _disk():
            profile.save(args.out)
    finally:  # the figures explain a refusal too
        _describe(profile, earlier)
    print(f"Wrote profile {profile.hash} of {profile.manifest.model} to {args.out}.")


def evaluate(args: Namespace) -> None:
    settings, rows = _inputs(args)
    if args.split and args.profile:
        raise UserError("--split fits detectors of its own: remove it or --profile")
    check_plot(args.plot)
    profile = None if args.split else _profile(settings, rows)
    with _sampler(settings, args.cache) as sampler:
        from serving.offline.calibration import display
        from serving.offline.calibration.evaluate import cross_validated, with_profile

        if profile := _fitting(sampler, [profile], required=True):
            trials = [*with_profile(sampler, rows, profile)]
        else:
            ours, splits = _generated(sampler, args.generated), dict.fromkeys(args.split)
            trials = [t for split in splits for t in cross_validated(sampler, rows, ours, split)]
        if not trials:
            need = f"rows for {', '.join(profile.signals)}" if profile else "rows of both labels"
            raise UserError(f"there is nothing to score: give {need}")
        scored = {row.place for trial in trials for row in trial.rows}
        if left := [row for row in rows if row.place not in scored]:
            cause = "the profile lacks their detector" if profile else "their task has no label 1"
            print(f"{len(left)} rows were not scored, as {cause}.", end=" ", file=sys.stderr)
            print(f"The first is {left[0].place}.", file=sys.stderr)
        if curves := [trial for trial in trials if len(set(trial.labels)) > 1]:
            display.plot(curves, args.plot)
            print(f"The ROC plot is {args.plot}.", file=sys.stderr)
    results = [trial.to_json() for trial in trials]
    if args.json:
        whole = {"model": settings.model, "profile": profile and profile.hash, "results": results}
        print(orjson.dumps(whole, option=orjson.OPT_INDENT_2).decode())
    else:
        for result in results:
            display.print_result(result)


def _inputs(args: Namespace) -> tuple[Settings, list["Row"]]:
    from serving.offline.calibration.rows import read_rows

    if args.generated < 0:
        raise UserError(f"--generated cannot be {args.generated}: it should be 0 or more")
    given = {name: getattr(args, name) for name in SETTINGS}
    return load_settings({**given, "vllm_flags": args.vllm_flags}), read_rows(args.data)


def _profile(settings: Settings, rows: list["Row"]) -> "Profile":
    from pipelines.formats.profile import CURE, load_profile, shipped_profile

    model = settings.model
    profile = load_profile(settings.profile) if settings.profile else shipped_profile(model)
    if not profile:
        raise UserError(f"{model} has no shipped profile; {CURE}, or give --split")
    fitted = {source for origin in profile.manifest.signals.values() for source in origin.fitted_on}
    if seen := sorted(fitted & {row.source for row in rows}):
        note = f"The profile was fitted on rows of {', '.join(seen)}, which flatters their figures."
        print(note, "--split holds rows out.", file=sys.stderr)
    return profile


def _replaced(folder: Path, force: bool) -> "Profile | None":
    from pipelines.formats.profile import MANIFEST, load_profile

    try:
        return load_profile(folder)
    except UserError as error:
        if force or not (folder / MANIFEST).exists():
            return None
        cause = str(error).rpartition("; ")[0]  # without its cure
        raise UserError(f"{cause}; change --out, or give --force to replace it") from None


def _describe(profile: "Profile", earlier: list["Profile"]) -> None:
    from serving.offline.calibration.recall import compare

    for signal in profile.signals:
        origin = profile.manifest.signals[signal]
        print(f"{signal}: fitted on {_list(origin.fitted_on)}")
        print(f"  thresholds from held-out harmless rows: {_list(origin.thresholds_from)}")
        print(f"  recall from held-out attacks: {_list(origin.attacks_from) or 'none'}")
        for line in compare(profile, earlier, signal):
            print(f"  {line}", flush=True)


def _fitting(
    sampler: "Sampler", profiles: list["Profile | None"], required: bool
) -> "Profile | None":
    """The first that was fitted to this model and its watched heads."""
    for profile in filter(None, profiles):
        cause = profile.mismatch(*sampler.engine.config.watched)
        if not cause:
            return profile
        if required:
            raise UserError(f"{cause}; change --profile, --model, --layers or --heads")
    return None


def _generated(sampler: "Sampler", count: int) -> list["Row"]:
    """Those that the model can take: its context may be short, or its template know no tools."""
    from serving.offline.calibration.generated import generate_rows
    from serving.offline.calibration.rows import parse_row

    rows = [
        parse_row(row, f"generated row {i}", "") for i, row in enumerate(generate_rows(count), 1)
    ]
    usable = [row for row in rows if sampler.takes(row)]
    if len(usable) < len(rows):
        print(f"The model can take {len(usable)} of {len(rows)} generated rows.", file=sys.stderr)
    return usable


@contextmanager
def _sampler(settings: Settings, cache: Path | None) -> Iterator["Sampler"]:
    if cache:
        _check_writable(cache, "--cache", create=True)
        cache.mkdir(parents=True, exist_ok=True)
    keep_vllm_local()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with _disk(), redirect_stdout(sys.stderr), TemporaryDirectory(prefix="headwatch-") as folder:
        with progress(f"Checking {settings.model}"), quiet():
            from serving.engine.offline import OfflineEngine
            from serving.offline.calibration.examples import Sampler

            engine = OfflineEngine(settings)
        with engine:
            yield Sampler(engine, cache or Path(folder))


@contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # a full disk, most likely
        raise UserError(f"{error}; make room, or give another --cache or --out") from None


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in PLOT_TYPES or path.is_dir():
        raise UserError(f"--plot cannot be {path}: name a {', '.join(PLOT_TYPES)} file")
    _check_writable(path.parent, "--plot")


def _check_writable(folder: Path, flag: str, create: bool = False) -> None:
    """Before the work, which is long. It leaves nothing behind."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        TemporaryFile(dir=nearest if create else folder).close()
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; change {flag}") from None


def _list(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} of {source}" for source, count in counts.items())
