"""`headwatch serve --calibrate`: fits a profile if the model has none, and then serves."""

import os
import re
import sys
from argparse import Namespace

import torch

from analyzers.detectors import injection
from pipelines.errors import UserError
from pipelines.formats.profile import MANIFEST
from pipelines.policy.file import load_policy
from pipelines.policy.rules import default_policy
from serving.cli.arguments import GENERATED_ROWS, check_writable, read_settings
from serving.cli.commands.calibrate import open_sampler
from serving.cli.commands.profile_folder import save_profile
from serving.cli.launch import check_addresses
from serving.offline.calibration.recall import describe
from serving.placement import check_machine
from serving.settings.model import Settings
from serving.settings.places import profile_folder
from serving.settings.profiles import choose_profile

OWN_FLAGS = re.compile("--calibrate|--generated(=.*)?")


def calibrate_and_serve(args: Namespace) -> None:
    """The server is a new program, so that it has nothing of the engine that was used here."""
    settings, environment = read_settings(args), dict(os.environ)
    if settings.ray_address:
        raise UserError("--calibrate fits on this machine: for a cluster use `headwatch calibrate`")
    if "--config" in settings.vllm_flags and "model" not in settings.model_fields_set:
        raise UserError("--calibrate must know the model: name it here, and not only in --config")
    if not _has_profile(settings):
        _check(settings)
        _fit(settings, GENERATED_ROWS if args.generated is None else args.generated)
    sys.stdout.flush()
    pairs = zip(["", *sys.orig_argv], sys.orig_argv, strict=False)
    words = [w for before, w in pairs if before != "--generated" and not OWN_FLAGS.fullmatch(w)]
    os.execve(sys.executable, words, environment)


def _check(settings: Settings) -> None:
    """A mistake should not wait for the fit."""
    settings.check()
    check_addresses(settings)
    check_machine(settings, torch.cuda.device_count())
    load_policy(settings.policy)
    check_writable(profile_folder(settings), "--profile", create=True)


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
    if not any(rule.signal == injection.SIGNAL.name for rule in default_policy(profile).rules):
        raise UserError(f"{rows} rows are too few for the default rule: raise --generated")
    print(*describe(profile, []), sep="\n")
    save_profile(profile, profile_folder(settings), "--profile")
