import os
import signal
import tempfile

import psutil
import pytest

from fleetrpc.client import AuthError, FleetError, LocalFleet, RefusedError, UnreachableError, aio, connect
from lab import FUNCTIONS, TOKEN, free_port, is_alive, until


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


async def test_a_local_fleet_starts_inside_a_running_loop_and_leaves_nothing(temporary):
    with LocalFleet(workers=2, preload=[FUNCTIONS]) as fleet, fleet.connect() as tracker:
        with tracker.request(fleet.key) as first:
            second = tracker.request(fleet.key)
            assert first.worker != second.worker
        pid = second.get_function("daemonise")()
    second.close()
    assert not is_alive(pid)
    assert os.listdir(temporary) == []
    with pytest.raises(UnreachableError):
        fleet.connect()


def test_a_local_fleet_that_cannot_start_says_so(temporary):
    with pytest.raises(FleetError, match="did not start"):
        LocalFleet(1, preload=["no_such_module"])
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_the_local_command_leaves_nothing(lab, temporary, number):
    local = lab.fleetrpc("local")
    local.says("FLEETRPC_TOKEN=")
    exported = dict(line.removeprefix("export ").split("=") for line in local.out.splitlines()[1:])
    assert lab.run("call", "--key", "local", "fleetrpc.echo", "1", env=exported).out == "1\n"
    family = psutil.Process(local.pid).children(recursive=True)
    assert local.stop(number) == (-number if number == signal.SIGKILL else 0)
    until(lambda: not any(is_alive(each.pid) for each in family))
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_child_processes_of_every_start_method_can_lease(lab, method):
    (lab.folder / "host.py").write_text("""
import multiprocessing, sys
from fleetrpc.client import LocalFleet, connect_tracker
def work(address, token):
    with connect_tracker(address, token=token) as tracker, tracker.request("local") as session:
        return session.get_function("fleetrpc.echo")(7)
if __name__ == "__main__":
    with LocalFleet(1) as fleet, fleet.connect(), multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(pool.starmap(work, [(fleet.address, fleet.token)] * 3))
""")
    host = lab.python("import os, sys; os.execv(sys.executable, [sys.executable, 'host.py', sys.argv[1]])", method)
    assert (host.wait(60), host.out) == (0, "[7, 7, 7]\n"), host.err


async def test_a_worker_without_a_tracker(lab):
    port = lab.fleetrpc("worker", "--port", 0, *lab.worker_flags("alone")).port
    with pytest.raises(AuthError, match="FLEETRPC_TOKEN"):
        connect("127.0.0.1", port, token="wrong")
    with connect("127.0.0.1", port, token=TOKEN) as session:
        assert (session.worker, session.get_function("scale")(2)) == ("alone", 4)
        with pytest.raises(RefusedError, match="busy"):
            connect("127.0.0.1", port, token=TOKEN)
    async with aio.connect(f"localhost:{port}", token=TOKEN) as session:
        assert await session.listdir() == []
    with pytest.raises(UnreachableError, match="Connection refused"):
        connect("127.0.0.1", free_port(), token=TOKEN)
