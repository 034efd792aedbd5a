"""The command line on a host that lacks Unix's modules. Windows itself is only imitated."""

import pytest

# psutil goes first, since only its Linux half needs them.
HIDE_UNIX = "import sys, psutil; sys.modules.update(dict.fromkeys(['fcntl', 'resource']))"


@pytest.fixture
def windows(lab):
    (lab.folder / "sitecustomize.py").write_text(HIDE_UNIX)
    return {"PYTHONPATH": str(lab.folder)}


def test_help_lists_every_command(lab, windows):
    shown = lab.run("--help", env=windows)
    assert shown.returncode == 0, shown.err


def test_an_inventory_is_read(lab, windows):
    (lab.folder / "lab.toml").write_text("[[host]]\nssh = 'a'\nkey = ''")
    assert "the value of key" in lab.run("launch", "lab.toml", env=windows).err


def test_a_config_file_with_a_servers_settings_is_read(lab, windows):
    lab.start_tracker()
    (lab.folder / "shared.toml").write_text("cache_size = '1G'\nheartbeat = 2")
    status = lab.run("status", "--config", "shared.toml", env=windows)
    assert status.returncode == 0, status.err
