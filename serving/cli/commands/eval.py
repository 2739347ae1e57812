"""`headwatch eval`: scores the detectors on labelled rows, beside baselines that need no model."""

import sys
from argparse import Namespace

import orjson

from pipelines.errors import UserError
from pipelines.formats.profile import CURE, Profile
from serving.cli.commands.calibrate import open_sampler, read_inputs
from serving.offline.calibration.rows import Row
from serving.settings.model import Settings
from serving.settings.profiles import choose_profile


def evaluate(args: Namespace) -> None:
    settings, rows = read_inputs(args)
    if args.split and args.profile:
        raise UserError("--split fits detectors of its own: remove it or --profile")
    profile = None if args.split else _profile_to_score(settings, rows)
    with open_sampler(settings, args.cache) as sampler:
        from serving.offline.calibration import display
        from serving.offline.calibration.evaluate import cross_validated, with_profile

        if profile:
            sampler.check_profile(profile)
            trials = [*with_profile(sampler, rows, profile)]
        else:
            generated = sampler.generated_rows(args.generated)
            trials = [*cross_validated(sampler, rows, generated, args.split)]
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


def _profile_to_score(settings: Settings, rows: list[Row]) -> Profile:
    if not (profile := choose_profile(settings)):
        raise UserError(f"{settings.model} has no shipped profile; {CURE}, or give --split")
    fitted = {source for origin in profile.manifest.signals.values() for source in origin.fitted_on}
    if seen := sorted(fitted & {row.source for row in rows}):
        note = f"The profile was fitted on rows of {', '.join(seen)}, which flatters their figures."
        print(note, "--split holds rows out.", file=sys.stderr)
    return profile
