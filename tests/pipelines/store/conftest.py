import pytest


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """Of a new store."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/reports.sqlite"
    return request.getfixturevalue("postgres").new_database()
