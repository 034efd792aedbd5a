"""A user with neither HOME nor an entry in passwd, as under systemd's DynamicUser or in a container."""

import pytest

from lab import need_namespace


@pytest.fixture
def homeless():
    need_namespace("user")
    unset = [f"--unset={name}" for name in ("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")]
    return "env", *unset, "unshare", "--map-user=54399", "--map-group=54399"


def test_a_whole_fleet_needs_no_home(lab, homeless):
    lab.start_tracker(under=homeless)
    lab.start_worker(under=homeless)
    (lab.folder / "large").write_bytes(bytes(2 << 20))
    done = lab.run("run", "--key", "board", "--upload", "large", "--cache", "ls", under=homeless)
    assert done.out == "large\n", done.err
    assert not (lab.folder / "~").exists()


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["tracker", "--port", 0], "give --state-dir"),
        (["worker", "--port", 0], "give --work-dir and --cache-dir"),
    ],
)
def test_a_server_asks_for_its_folders(lab, homeless, words, remedy):
    assert remedy in lab.run(*words, under=homeless).err


def test_a_missing_token_is_explained(lab, homeless):
    assert "set FLEETRPC_TOKEN" in lab.run("status", under=homeless, env={"FLEETRPC_TOKEN": ""}).err


def test_a_login_is_refused(lab, homeless):
    lab.start_tracker()
    assert "set HOME" in lab.run("login", lab.address, under=homeless).err
