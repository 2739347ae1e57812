"""Which profile a server uses, and what its rules can look for with it."""

import shlex

from analyzers.detectors import injection
from pipelines.errors import UserError
from pipelines.formats.profile import CURE, MANIFEST, Profile, load_profile, shipped_profile
from pipelines.policy.clients import PolicyFile
from pipelines.policy.rules import Policy, default_policy
from serving.settings.model import Settings
from serving.settings.places import profile_folder

MAX_SHOWN_RULES = 8
NEED_ANSWERS = {"repetition.score", "ungrounded.score", "tools.repeats"}
NEED_ANSWERS |= {"svd.trend", "fingerprint.drift"}


def choose_profile(settings: Settings) -> Profile | None:
    """The one that `--profile` names, or else the user's own for this model, or the shipped one."""
    if settings.profile or (profile_folder(settings) / MANIFEST).exists():
        return load_profile(settings.profile or profile_folder(settings))
    return shipped_profile(settings.model)


def usable_profile(
    settings: Settings, profile: Profile | None, mismatch: str | None
) -> Profile | None:
    """A shipped profile that does not fit is left out. One that was asked for is refused."""
    if mismatch and settings.profile:
        raise UserError(f"--profile {settings.profile}: {mismatch}; {CURE}")
    return None if mismatch else profile


def check_rules(
    settings: Settings,
    policy: Policy,
    profile: Profile | None,
    model: str,
    layers: tuple[int, ...],
    heads: tuple[int, ...],
    scans: bool = False,
) -> None:
    """Refuse a profile or a rule that does not fit, before the weights load."""
    mismatch = profile.mismatch(model, layers, heads) if profile else None
    profile = usable_profile(settings, profile, mismatch)
    try:
        policy.prepare(layers, heads, profile)
    except UserError as error:
        if settings.profile or not ((folder := profile_folder(settings)) / MANIFEST).exists():
            raise
        raise UserError(f"{error}. The profile in use is your own, in {folder}") from None
    if scans and not judges_documents(policy if settings.policy else default_policy(profile)):
        why = _why_no_injection_rule(settings, profile, "scan")
        raise UserError(f"a scan could find nothing: {why}")


def judges_documents(policy: Policy) -> bool:
    """Whether a rule can fire on a document alone, which is one window with no answer."""
    rules = (rule for rule in policy.rules if rule.step_one or not rule.signal.startswith("probe."))
    return any(rule.for_windows == 1 and rule.signal not in NEED_ANSWERS for rule in rules)


def explain_rules(settings: Settings, policy: PolicyFile, profile: Profile | None) -> str:
    """The text that `serve` prints at start: the rules, and a note if none is for injections."""
    source = settings.policy or "the default policy"
    effect = "enforce mode" if policy.enforces else "monitor mode, which stops nothing"
    lines = [f"Rules of {source}, in {effect}:{'' if policy.rules else ' none.'}"]
    lines += [f"  {rule}" for rule in policy.rules[:MAX_SHOWN_RULES]]
    if hidden := len(policy.rules[MAX_SHOWN_RULES:]):
        lines.append(f"  and {hidden} more, which `headwatch check` prints")
    if policy.clients is not None:
        enforcing = sum(client.enforces for client in policy.clients)
        lines.append(f"Clients: {len(policy.clients)}, with {enforcing} in enforce mode.")
    rules = (rule for each in policy.policies.values() for rule in each.rules)
    if not any(rule.signal == injection.SIGNAL.name for rule in rules):
        why = _why_no_injection_rule(settings, profile, "serve")
        lines.append(f"Injections are not looked for: {why}")
    return "\n".join(lines)


def _why_no_injection_rule(settings: Settings, profile: Profile | None, verb: str) -> str:
    if profile and injection.SIGNAL.name in profile.signals:
        if settings.policy:
            return f"no rule reads {injection.SIGNAL.name}."
        return "the profile has too few harmless rows for a false-positive rate of 0.01."
    command = ["headwatch", "calibrate", "--model", settings.model, "--out", "profile"]
    for name in sorted(settings.model_fields_set & {"layers", "heads"}):
        chosen = getattr(settings, name)
        value = chosen if isinstance(chosen, str) else ",".join(map(str, chosen))
        command.append(f"--{name}={value}")
    make = "Add --calibrate. Or make" if verb == "serve" else "Make"
    return (
        "no profile fits this model and its watched heads.\n"
        f"{make} one, and then {verb} with --profile profile:\n  {shlex.join(command)}"
    )
