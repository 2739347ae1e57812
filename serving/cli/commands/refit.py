"""`headwatch calibrate --store`: refits the thresholds on a server's own traffic."""

import os
import sys
from argparse import Namespace
from datetime import UTC, datetime

from tqdm import tqdm

from pipelines.errors import UserError
from pipelines.formats.profile import Profile, load_profile, shipped_profiles
from pipelines.policy.query import microseconds
from pipelines.store.database import Database
from pipelines.store.figures import history, whole_since
from serving.cli.arguments import GENERATED_ROWS, check_writable, read_settings
from serving.cli.commands.profile_folder import profile_to_replace, save_profile
from serving.offline.calibration import traffic
from serving.offline.calibration.recall import compare, guarded
from serving.settings.places import state_folder, store_settings


def refit(args: Namespace) -> None:
    _refuse_other_flags(args)
    check_writable(args.out, "--out", create=True)
    settings, replaced = read_settings(args), profile_to_replace(args.out, args.force)
    given = load_profile(settings.profile) if settings.profile else replaced
    stored = _read(args)
    is_default = args.out.resolve().is_relative_to(state_folder().resolve())
    found = (
        (each, traffic.samples_for(each, stored, is_default))
        for each in ([given] if given else shipped_profiles())
    )
    base, samples = next((pair for pair in found if pair[1]), (None, {}))
    if not base:
        whose = f"the profile in {settings.profile or args.out}" if given else "a shipped profile"
        cure = "give the server's profile as --profile" if stored else "send it some requests"
        raise UserError(f"the store has no scores from the detectors of {whose}; {cure}")

    new = traffic.refitted(base, samples)
    earlier = [*{each.hash: each for each in (replaced, base) if each}.values()]
    labelled = [traffic.on_labelled(each, samples) for each in (new, base)]
    for signal, sample in samples.items():
        print(f"{signal}: thresholds from {len(sample.harmless)} harmless conversations")
        _show(signal, "the profile's own attacks", new, earlier[0])
        if len(sample.attacks):
            _show(signal, f"the {len(sample.attacks)} labelled attacks", *labelled)
        print(*traffic.describe_left_out(signal, sample), end="\n" * bool(sample.unlabelled))
    if any(len(sample.attacks) for sample in samples.values()):
        guarded(labelled[0], labelled[1:], args.force)
    save_profile(guarded(new, earlier, args.force), args.out)


def _refuse_other_flags(args: Namespace) -> None:
    others = {"DATA": args.data, "--generated": args.generated != GENERATED_ROWS}
    others |= {"--split": args.split != "group", "--cache": args.cache}
    others |= {"--layers": args.layers, "--heads": args.heads} | dict.fromkeys(args.vllm_flags, 1)
    if name := next(filter(others.get, others), None):
        raise UserError(f"--store refits thresholds without the model: remove {name}, or --store")


def _read(args: Namespace) -> dict[tuple[str, str], traffic.Traffic]:
    try:
        since = microseconds(args.since or 0)
    except ValueError as error:
        raise UserError(f"--since cannot be {args.since!r}: {error}") from None
    if not (store := store_settings(read_settings(args))):
        raise UserError("--store none has no reports; give the URL that `headwatch serve` prints")
    database = Database(store)
    if database.file and not os.path.exists(database.file):
        raise UserError(f"there is no store {database.file}; give the URL that the server prints")
    database.open()
    if (start := whole_since(database, since)) > since:
        print(
            f"Clean reports before {datetime.fromtimestamp(start // 10**6, UTC):%F %H:%M} UTC were "
            "deleted for room, so harmless ones count from then on. For more, raise --store-bytes.",
            file=sys.stderr,
        )
    reports = history(database, since, traffic.MAX_REPORTS)
    return traffic.by_detector(tqdm(reports, "Reading", unit=" reports", delay=1, leave=False))


def _show(signal: str, attacks: str, new: Profile, old: Profile) -> None:
    print(f"  recall on {attacks}:", *compare(new, [old], signal), sep="\n    ", flush=True)
