"""Unchanged TVM clients on our tracker and workers."""

import socket
import struct
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import rpc
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig, RPCConfig, RPCRunner, RunnerInput

import raw
import tvm_peers
from fleetrpc.client import RemoteError
from fleetrpc.client.tvm import create_session
from lab import TOKEN, is_alive, program, until


@pytest.fixture
def request_board(open_lab):
    tracker = rpc.connect_tracker("127.0.0.1", open_lab.tracker.port)
    yield lambda **options: tracker.request("board", **options)
    tracker.close()


def last_lease(lab):
    return lab.await_state("w1", "free")["last_lease"]


@pytest.mark.parametrize("name", ["kernel.so", "kernel.tar", "kernel.o"])
def test_upload_load_run_and_time(request_board, tmp_path, name):
    kernel = tvm_peers.add_one(parallel=True)
    kernel.mod.write_to_file(str(tmp_path / name)) if name.endswith(".o") else kernel.export_library(tmp_path / name)
    remote = request_board()
    remote.upload(str(tmp_path / name))
    module = remote.load_module(name)
    a, b = (tvm.runtime.tensor(np.arange(1024, dtype="float32"), remote.cpu()) for _ in range(2))
    assert module.time_evaluator("main", remote.cpu())(a, b).mean > 0
    assert np.array_equal(b.numpy(), np.arange(1, 1025))
    (listed,) = (each for each in remote.listdir("").split(",") if each.endswith(f"/{name}"))
    assert remote.download(listed) == remote.download(name)
    assert remote.download_linked_module(name)[:4] == b"\x7fELF"
    assert remote.download(name) == (tmp_path / name).read_bytes()
    for gone in name, name, "":
        remote.remove(gone)


def test_the_folder_is_confined(request_board, tmp_path):
    with pytest.raises(RuntimeError, match="refused"):
        request_board().upload(bytearray(b"x"), str(tmp_path / "escaped"))
    assert not (tmp_path / "escaped").exists()


def test_there_is_one_registry(open_lab, request_board):
    remote = request_board()
    assert (remote.get_function("scale")(21), remote.get_function("double_later")(2)) == (42, 4)
    ones = tvm.runtime.tensor(np.ones(3, "float32"), remote.cpu())
    assert remote.get_function("scale")(ones, 3).numpy().tolist() == [3, 3, 3]
    with pytest.raises(RuntimeError, match="sensor 3"):
        remote.get_function("fail")("sensor 3")
    del remote, ones
    with open_lab.client.request("board") as session:
        assert session.get_function("runtime.RuntimeEnabled")("cpu")
        session.get_function("execute")("import tvm_ffi; tvm_ffi.register_global_func('scale', abs, override=True)")
        assert session.get_function("scale")(-3) == 3
        assert session.remove_global_func("runtime.NumThreads")
        assert "runtime.NumThreads" not in session.list_global_func_names()
        with pytest.raises(RemoteError, match="TypeError"):
            session.get_function("runtime.RuntimeEnabled")()


def test_summaries(open_lab):
    port = open_lab.tracker.port
    query = [sys.executable, "-m", "tvm.exec.query_rpc_tracker", "--host", "127.0.0.1", "--port", str(port)]
    open_lab.await_state("w1", "free")
    assert "board   1      1     0" in subprocess.run(query, capture_output=True, text=True, check=True).stdout
    assert RPCConfig("127.0.0.1", port, "board").count_num_servers() == 1
    tracker = rpc.connect_tracker("127.0.0.1", port)
    assert tracker.request_and_run("board", lambda remote: remote.get_function("scale")(2)) == 4
    tracker.close()
    assert tvm.__version__ in open_lab.run("status").out


def test_a_crash_and_a_timeout_are_explained(open_lab, request_board):
    with pytest.raises(RuntimeError, match=r"worker w1: the session crashed with SIGSEGV(?s:.*)last words"):
        request_board().get_function("segfault")()
    assert last_lease(open_lab)["outcome"] == "crashed"
    with pytest.raises(tvm.error.RPCSessionTimeoutError, match="limit of 1 s"):
        request_board(session_timeout=1).get_function("spin")()
    assert last_lease(open_lab)["outcome"] == "timeout"


def test_a_client_that_dies_during_a_call_frees_the_device(open_lab, tmp_path):
    client = open_lab.python(
        "import sys; from tvm import rpc; remote = rpc.connect_tracker('127.0.0.1', int(sys.argv[1])).request('board');"
        "print(remote.get_function('daemonise')()); remote.get_function('spin')(sys.argv[2])",
        *(open_lab.tracker.port, tmp_path / "started"),
    )
    until((tmp_path / "started").exists)
    client.stop()
    assert last_lease(open_lab)["outcome"] == "abandoned"
    assert not is_alive(int(client.out))


def test_a_direct_connection_waits_for_the_holder(open_lab, threads):
    with open_lab.client.request("board") as session:
        waiting = threads.submit(lambda: rpc.connect("127.0.0.1", open_lab.port, "board").get_function("pid")())
        first = session.get_function("pid")()
    assert waiting.result() != first
    assert last_lease(open_lab)["user"] == "tvm@127.0.0.1"
    with pytest.raises(RuntimeError, match="cannot find server"):
        rpc.connect("127.0.0.1", open_lab.port, "another-key")


def test_a_client_from_before_the_wire_break_is_diagnosed(open_lab):
    def packet(body):
        return struct.pack("<Q", len(body)) + body

    with tvm_peers.greet(open_lab.port, "client:board") as sock:
        assert (sock.recv(4), tvm_peers.read_counted(sock)) == (tvm_peers.SESSION_MAGIC, b"server:board")
        sock.sendall(packet(struct.pack("<iQ5si", 2, 5, b"0.8.0", 0)))
        assert sock.recv(16, socket.MSG_WAITALL) == packet(struct.pack("<ii", 4, 0))
        sock.sendall(packet(struct.pack("<iiiQ5s", 9, 1, 11, 5, b"scale")))
        answer = raw.read_to_end(sock)
    assert struct.unpack_from("<iii", answer, 8) == (5, 1, 11)
    assert b"0.21" in answer
    assert "TVM 0.20 or older" in last_lease(open_lab)["detail"]
    assert "TVM 0.20 or older" in open_lab.run("status").out


def test_both_kinds_of_client_share_one_queue_and_tvm_ones_are_known_by_address(open_lab, threads):
    port = open_lab.tracker.port
    with (
        open_lab.client.request("board"),
        tvm_peers.peer(port, "127.0.0.2") as one,
        tvm_peers.peer(port, "127.0.0.3") as two,
    ):
        one.send('[4, "board", "", 1]')
        open_lab.await_pending(1)
        client = open_lab.connect(user="ours")
        ours = threads.submit(client.request, "board")
        open_lab.await_pending(2)
        two.send('[4, "board", "", 9]')
        open_lab.await_pending(3)
        users = [request["user"] for request in open_lab.client.summary()["requests"]]
        assert users == ["tvm@127.0.0.3", "tvm@127.0.0.2", "ours"]
    ours.result().close()
    client.close()


def test_tvms_protocol_is_refused_until_a_flag_allows_it(lab):
    worker = lab.start_worker()
    with pytest.raises(OSError, match="reset"):
        rpc.connect_tracker("127.0.0.1", lab.tracker.port)
    with pytest.raises(RuntimeError, match="cannot find server"):
        rpc.connect("127.0.0.1", worker.port, "board")
    for server in lab.tracker, worker:
        server.says("add --tvm-allow 127.0.0.1")
    assert lab.client.request_tvm("board").get_function("scale")(2) == 4
    assert last_lease(lab)["outcome"] == "released"


def test_a_tvm_session_meets_the_idle_timeout(lab):
    lab.start_worker("w1", "--idle-timeout", 1)
    sleep = lab.client.request_tvm("board").get_function("sleep")
    sleep(1.6)
    assert last_lease(lab)["outcome"] == "idle"
    with pytest.raises(tvm.error.RPCSessionTimeoutError, match="--idle-timeout"):
        sleep(0)


def test_load_library(lab):
    (lab.folder / "extra.c").write_text("int answer(void) { return 42; }")
    subprocess.run([program("cc"), "-shared", "-o", "extra.so", "extra.c"], cwd=lab.folder, check=True)
    lab.start_worker("w1", "--load-library", "extra.so:./extra.so", "--silent", "--port", 19090, "--port-end", 19990)
    assert lab.request().get_function("evaluate")("ctypes.CDLL(None).answer()") == 42
    assert 19090 <= int(lab.worker()["addresses"][0].split(":")[1]) < 19990


@pytest.mark.parametrize("with_token", [False, True], ids=["tvm-allow", "token"])
def test_the_tuners_runner(open_lab, tmp_path, monkeypatch, with_token):
    monkeypatch.setenv("FLEETRPC_TOKEN", TOKEN)
    tvm_peers.add_one().export_library(tmp_path / "tvm_tmp_mod.tar")
    arguments = [meta_schedule.arg_info.TensorInfo("float32", (1024,))] * 2
    runner = RPCRunner(
        RPCConfig("127.0.0.1", open_lab.tracker.port, "board", session_timeout_sec=60),
        EvaluatorConfig(number=1, repeat=2, min_repeat_ms=0),
        f_create_session=create_session if with_token else None,
    )
    try:
        result = runner.run([RunnerInput(str(tmp_path / "tvm_tmp_mod.tar"), "cpu", arguments)])[0].result()
    finally:
        runner.pool.shutdown()
    assert result.error_msg is None
    assert [0 < float(seconds) < 1 for seconds in result.run_secs] == [True, True]
    assert (last_lease(open_lab)["user"] == "tvm@127.0.0.1") != with_token


def test_a_key_stays_in_the_summary_after_its_last_worker_has_left(lab):
    lab.start_tracker(*tvm_peers.OPEN)
    lab.start_worker().stop()
    lab.await_state("w1", "offline")
    tracker = rpc.connect_tracker("127.0.0.1", lab.tracker.port)
    assert tracker.summary()["queue_info"] == {"board": {"free": 0, "pending": 0}}
    tracker.close()


def test_a_forked_child_never_answers_a_tvm_client(request_board):
    remote = request_board()
    code = "os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else sys.exit(3)"
    assert remote.get_function("evaluate")(code) == 3
    assert remote.get_function("scale")(21) == 42


def test_the_trackers_limits_refuse_a_priority(lab):
    lab.start_tracker(*tvm_peers.OPEN, "--tvm-max-priority", 2)
    tracker = rpc.connect_tracker("127.0.0.1", lab.tracker.port)
    with pytest.raises(RuntimeError, match="--max-priority"):
        tracker.request("board", priority=3, max_retry=1)
    tracker.close()


def test_the_trackers_limits_end_a_session(lab):
    lab.start_tracker(*tvm_peers.OPEN, "--tvm-max-time", 0.2)
    lab.start_worker()
    tracker = rpc.connect_tracker("127.0.0.1", lab.tracker.port)
    remote = tracker.request("board")
    assert "(--max-time)" in until(lambda: lab.worker()["last_lease"])["detail"]
    del remote
    tracker.close()
