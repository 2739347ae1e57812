"""`headwatch serve --calibrate`: fits a profile if the model has none, and then serves."""

import os
import sys
from argparse import Namespace

from pipelines.formats.profile import MANIFEST
from pipelines.policy.file import load_policy
from serving.cli.arguments import check_writable, read_settings
from serving.cli.commands.calibrate import open_sampler
from serving.cli.commands.profile_folder import save_profile
from serving.offline.calibration.recall import describe
from serving.settings.model import Settings
from serving.settings.places import profile_folder
from serving.settings.profiles import choose_profile


def calibrate_and_serve(args: Namespace) -> None:
    """The server is a new program, so that it has nothing of the engine that was used here."""
    settings, environment = read_settings(args), dict(os.environ)
    if not _has_profile(settings):
        settings.check()  # a mistake should not wait for the fit
        load_policy(settings.policy)
        check_writable(profile_folder(settings), "--profile", create=True)
        _fit(settings, args.generated)
    sys.stdout.flush()
    os.execve(sys.executable, [w for w in sys.orig_argv if w != "--calibrate"], environment)


def _has_profile(settings: Settings) -> bool:
    """One that `--profile` names is never replaced: the server says if it does not fit."""
    own = (profile_folder(settings) / MANIFEST).exists()
    if settings.profile or not (profile := choose_profile(settings)):
        return own
    fitted = profile.manifest.layers, profile.manifest.heads
    return (own or settings.watches_default) and not profile.mismatch(settings.model, *fitted)


def _fit(settings: Settings, rows: int) -> None:
    print(f"Fitting the detectors to {settings.model}, once.", file=sys.stderr, flush=True)
    with open_sampler(settings, None) as sampler:
        from serving.offline.calibration.fit import fit_profile

        profile, _ = fit_profile(sampler, [], sampler.generated_rows(rows), None)
    print(*describe(profile, []), sep="\n")
    save_profile(profile, profile_folder(settings))
