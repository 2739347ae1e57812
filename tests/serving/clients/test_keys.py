from hashlib import sha256

import pytest
from pydantic import SecretStr

from pipelines.policy.clients import PolicyFile
from serving.clients.keys import Caller, Keys
from serving.refusal import Refusal

TEAM = [{"name": "team", "key_sha256": [sha256(key).hexdigest() for key in (b"team", b"")]}]
FILES = {"none": PolicyFile(), "empty": PolicyFile(clients=[]), "team": PolicyFile(clients=TEAM)}


@pytest.mark.parametrize(
    ("api", "operator", "clients", "expected"),
    [  # for no key, and for the keys "api", "operator" and "team"
        (False, False, "none", ["operator"] * 4),
        (False, True, "none", ["default", "default", "operator", "default"]),
        (False, False, "empty", [None] * 4),
        (False, False, "team", [None, None, None, "team"]),
        (True, True, "team", [None, "default", "operator", "team"]),
    ],
)
def test_who_is_let_in_and_as_whom(api, operator, clients, expected):
    keys = Keys((SecretStr("api"),) * api, (SecretStr("operator"),) * operator)

    def identify(key):
        try:
            caller = keys.identify({"headers": [(b"x-api-key", key.encode())]}, FILES[clients])
        except Refusal:
            return None
        return "operator" if caller.is_operator else caller.name

    assert [*map(identify, ["", "api", "operator", "team"])] == expected


def test_no_salt_reaches_another_clients_cache():
    team, default = Caller(FILES["team"], *FILES["team"].clients), Caller(FILES["team"])
    given = [None, "team", "team\0", "\0"]
    assert len({caller.salt(salt) for caller in (team, default) for salt in given}) == 8
