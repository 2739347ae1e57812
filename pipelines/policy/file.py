"""Reads a policy from its YAML file, and explains each mistake in one line."""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pipelines.errors import UserError
from pipelines.policy.clients import PolicyFile
from pipelines.policy.rules import fold

MAX_FILE_BYTES = 2**20


def load_policy(path: Path | None) -> PolicyFile:
    """With no path, an empty policy, which `default_policy` replaces once a profile is chosen."""
    return PolicyFile() if path is None else parse_policy(read_policy(path), path)


def read_policy(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read policy {path}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise UserError(f"policy {path} is larger than the limit of 1 MiB")
    return text


def parse_policy(text: bytes, path: Path) -> PolicyFile:
    try:
        data = yaml.load(text, _Loader)
        if data is None:
            raise UserError(f"policy {path} is empty; for no rules write `rules: []`")
        return PolicyFile.model_validate(data)
    except yaml.MarkedYAMLError as error:
        raise UserError(f"policy {path}{_explain_syntax(error)}") from None
    except yaml.YAMLError:
        raise UserError(f"policy {path} is not text that YAML allows; save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"policy {path} is nested too deeply") from None
    except ValidationError as error:
        raise UserError(f"policy {path}: {_explain(error)}") from None


class _Loader(yaml.SafeLoader):
    """Folds the case of keys, and refuses a repeated key where YAML would keep the last.

    Values stay text until a field reads them. YAML 1.1 would guess: 010 is 8, 1:30 is 90, and a
    rule named `no` is false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.removeprefix("tag:yaml.org,2002:") not in ("map", "seq", "str", "null"):
            problem = f"a policy takes no YAML tags; remove the tag {node.tag}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                key.value = fold(key.value).replace("-", "_")
                if key.value in keys:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                keys.add(key.value)
        return super().construct_mapping(node, deep)


def _explain_syntax(error: yaml.MarkedYAMLError) -> str:
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if not (mark := error.problem_mark):
        return f": {problem}"
    # An odd space can be reported a line late: YAML reads on as if the value continued.
    for number, line in enumerate((mark.buffer or "").splitlines()[: mark.line + 1], 1):
        if odd := re.match(r" *(\t)|[^#:]*:?([^\S \t])", line):
            space = odd[1] or odd[2]
            return f", line {number}: YAML needs plain spaces, and this line has {space!r}"
    return f", line {mark.line + 1}: {problem}"


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    place: list[Any] = []
    for step in first["loc"]:
        if not isinstance(step, int):
            place.append(step)
        elif place[-1] in ("rules", "clients"):
            place[-1] = f"{place[-1].removesuffix('s')} {step + 1}"
    problem = first["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    if first["type"] != "value_error" and isinstance(first["input"], str):
        problem += f", not {first['input'][:40]!r}"
    return ": ".join([*map(str, place), problem])
