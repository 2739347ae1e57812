import psutil
import pytest

from pipelines import memory

TOTAL = psutil.virtual_memory().total


@pytest.mark.parametrize("name", memory.LIMITS)
@pytest.mark.parametrize(("limit", "expected"), [(2**20, 2**20), ("max", TOTAL), (2**63, TOTAL)])
def test_a_containers_limit_counts_if_it_is_lower(name, limit, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(f"{limit}\n")
    assert memory.machine_memory() == expected
