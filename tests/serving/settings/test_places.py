from serving.settings.model import Settings
from serving.settings.places import store_settings, without_unwritable_store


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
