"""`headwatch new-key`: makes a client's key, and prints the lines for the policy file."""

import secrets
from argparse import Namespace
from hashlib import sha256

import yaml

from pipelines.errors import UserError
from pipelines.policy.clients import check_name


def new_key(args: Namespace) -> None:
    try:
        name = check_name(args.name)
    except ValueError as error:
        raise UserError(str(error)) from None
    key = f"hw-{secrets.token_hex(24)}"
    entry = {"name": name, "key_sha256": sha256(key.encode()).hexdigest()}
    print(f"Give this key to the client. It is stored nowhere, and is not shown again:\n\n{key}\n")
    print("Add these lines under `clients:` in the policy file:\n")
    for line in yaml.safe_dump([entry], sort_keys=False, allow_unicode=True).splitlines():
        print(f"  {line}")
