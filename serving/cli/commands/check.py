"""`headwatch check`: validates a policy file, and prints its settings and rules."""

from argparse import Namespace

from pipelines.policy.file import load_policy
from pipelines.policy.rules import Policy

SETTINGS = ["mode", "on_unchecked", "timeout_seconds", "allow_untrusted_spans"]
SETTINGS += ["allow_attention_biases", "annotate"]


def check(args: Namespace) -> None:
    file = load_policy(args.policy)
    print(f"{args.policy} is valid (policy {file.hash}).")
    _show(file, SETTINGS)
    for client in file.clients or ():
        print(f"\nclient {client.name} (policy {file.of(client.name).hash})")
        _show(client, ["max_sequences", "tokens_per_minute", *SETTINGS])


def _show(policy: Policy, names: list[str]) -> None:
    for name in names:
        print(f"{name}: {str(getattr(policy, name)).lower()}")
    print(f"untrusted_roles: {', '.join(policy.untrusted_roles) or 'none'}")
    print(f"rules: {len(policy.rules)}", *policy.rules, sep="\n  ")
