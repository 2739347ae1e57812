"""`make setup` installs the same versions under each Python, and the tests run under only one."""

from importlib.metadata import distributions, metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

LINES = (Path(__file__).parents[1] / "constraints.txt").read_text().splitlines()[1:]
PINS = dict(line.split("==") for line in LINES)
SUPPORTED = SpecifierSet(metadata("vllm")["Requires-Python"])


@pytest.mark.parametrize("python", [*SUPPORTED.filter(f"3.{minor}" for minor in range(11, 30))])
def test_the_pins_agree_with_each_other(python):
    environment = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    met = {}
    for package in distributions():
        for need in map(Requirement, package.requires or ()):
            pin = PINS.get(canonicalize_name(need.name))
            if pin and (not need.marker or need.marker.evaluate(environment)):
                met[f"{package.name} needs {need}"] = need.specifier.contains(pin, prereleases=True)
    assert len(met) > len(PINS)
    assert [need for need, fine in met.items() if not fine] == []
