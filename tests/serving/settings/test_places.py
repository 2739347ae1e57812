import pytest

from pipelines.errors import UserError
from pipelines.formats.profile import shipped_profile
from pipelines.policy.rules import Policy
from serving.settings.model import Settings
from serving.settings.places import profile_folder, store_settings, without_unwritable_store
from serving.settings.profiles import check_rules


def test_each_model_and_port_has_a_private_store_of_its_own():
    servers = [{"model": "a/m"}, {"model": "b/m"}, {"model": "a/m", "port": 1}]
    stores = [store_settings(Settings(**each)) for each in servers]
    assert (len({each.url for each in stores}), {each.private for each in stores}) == (3, {True})
    assert not store_settings(Settings(store=stores[0].url)).private


def test_a_server_whose_user_has_no_folder_starts_without_a_store(tmp_path, monkeypatch, capsys):
    assert store_settings(without_unwritable_store(Settings()))
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert store_settings(without_unwritable_store(Settings())) is None
    assert "only in memory" in capsys.readouterr().err


def test_a_rule_that_the_users_own_profile_cannot_serve_names_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    rule = {"name": "a", "signal": "injection.score", "false_positive_rate": 1e-5, "action": "flag"}
    profile = shipped_profile(Settings().model)
    watched = profile.manifest.model, profile.manifest.layers, profile.manifest.heads
    with pytest.raises(UserError, match=r"more rows$"):
        check_rules(Settings(), Policy(rules=[rule]), profile, *watched)
    profile.save(profile_folder(Settings()))
    with pytest.raises(UserError, match=f"your own, in {tmp_path}"):
        check_rules(Settings(), Policy(rules=[rule]), profile, *watched)
