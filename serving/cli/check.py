"""`headwatch check`: validates a policy file, and prints its settings and rules."""

from argparse import Namespace

from pipelines.policy.file import load_policy


def check(args: Namespace) -> None:
    policy = load_policy(args.policy)
    print(f"{args.policy} is valid (policy {policy.hash}).")
    allowances = ("allow_untrusted_spans", "allow_attention_biases")
    for name in ("mode", "on_unchecked", "timeout_seconds", *allowances):
        print(f"{name}: {str(getattr(policy, name)).lower()}")
    print(f"untrusted_roles: {', '.join(policy.untrusted_roles) or 'none'}")
    print(f"rules: {len(policy.rules)}", *policy.rules, sep="\n  ")
