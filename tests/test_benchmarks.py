"""The benchmarks are run by hand. These are the ways in which one breaks unseen."""

import importlib
from importlib.util import find_spec
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))


def test_no_benchmark_hides_a_package():
    """Its folder comes first on the path. Transformers imports `kernels` if it finds one."""
    assert NAMES
    assert not [name for name in NAMES if find_spec(name) or name == "kernels"]


@pytest.mark.parametrize("name", NAMES)
def test_what_a_benchmark_imports_exists(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    assert Path(importlib.import_module(name).__file__).parent == FOLDER
