import hashlib
import os

import pytest

from fleetrpc.client import ConfigError, LimitError, MissingFileError, PathError, RemoteError


def test_bytes_files_and_removal(session, tmp_path):
    (tmp_path / "a b é.txt").write_bytes(b"file")
    session.upload(tmp_path / "a b é.txt")
    session.upload(b"", "deep/er/empty")
    assert (session.listdir(), session.listdir("deep/er")) == (["a b é.txt", "deep"], ["empty"])
    assert session.get_function("evaluate")("open('a b é.txt').read()") == "file"
    assert (session.download("a b é.txt"), session.download("deep/er/empty")) == (b"file", b"")
    session.remove("deep")
    assert session.listdir() == ["a b é.txt"]
    for missing in session.download, session.remove, session.listdir:
        with pytest.raises((MissingFileError, RemoteError), match="deep"):
            missing("deep")
    with pytest.raises(ConfigError, match="target"):
        session.upload(b"nameless")


def test_a_folder_makes_the_round_trip(session, tmp_path):
    (tmp_path / "build" / "empty").mkdir(parents=True)
    (tmp_path / "build" / "run.sh").write_text("#!/bin/sh")
    (tmp_path / "build" / "run.sh").chmod(0o755)
    (tmp_path / "build" / "data").write_text("data")
    session.upload(f"{tmp_path}/build/")
    session.download("build", to=tmp_path / "copy")
    copied = {path.name: path.is_file() and os.access(path, os.X_OK) for path in (tmp_path / "copy").iterdir()}
    assert copied == {"empty": False, "run.sh": True, "data": False}
    session.download("build/data", to=tmp_path)
    assert (tmp_path / "data").read_text() == "data"
    with pytest.raises(PathError, match="is a folder"):
        session.download("build")
    assert session.listdir() == ["build"]


def test_a_large_file_arrives_whole(session, tmp_path):
    content = os.urandom(1 << 20) * 48 + b"end"
    (tmp_path / "large").write_bytes(content)
    session.upload(tmp_path / "large")
    session.download("large", to=tmp_path / "back")
    assert hashlib.sha256((tmp_path / "back").read_bytes()).digest() == hashlib.sha256(content).digest()


@pytest.mark.parametrize("way_out", ["relative", "absolute", "link", "linked folder"])
def test_names_that_lead_out_are_refused(session, tmp_path, way_out):
    marker = tmp_path / "marker"
    marker.write_text("untouched")
    evaluate = session.get_function("evaluate")
    evaluate("os.symlink(args[0], 'link'), os.symlink(args[1], 'folder')", str(marker), str(tmp_path))
    name = {
        "relative": os.path.relpath(marker, evaluate("os.getcwd()")),
        "absolute": str(marker),
        "link": "link",
        "linked folder": "folder/marker",
    }[way_out]
    by_tvm_name = [session.get_function(f"tvm.rpc.server.{each}") for each in ("upload", "download", "remove")]
    uploads = [lambda name: session.upload(b"x", name), lambda name: by_tvm_name[0](name, b"x")]
    for use in *uploads, session.download, session.remove, *by_tvm_name[1:]:
        with pytest.raises(PathError, match="refused"):
            use(name)
    assert marker.read_text() == "untouched"


@pytest.mark.parametrize("name", ["../marker", "link/marker", "{tmp_path}/marker"])
def test_names_from_a_worker_cannot_leave_the_hosts_folder(session, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    session.get_function("execute")(
        "from fleetrpc.common.wire.values import Stream\n"
        f"parts = [dict(name={name.format(tmp_path=tmp_path)!r}), bytes(20 << 20)]\n"
        "register_global_func('fleetrpc.download', lambda _: Stream(parts), override=True)"
    )
    with pytest.raises(PathError, match="refused"):
        session.download("anything", to=tmp_path / "out")
    assert not (tmp_path / "marker").exists()
    session.upload(bytes(20 << 20), "still-in-step")
    assert session.listdir() == ["still-in-step"]


def test_overriding_workpath_moves_every_function(session, tmp_path):
    session.get_function("execute")(
        f"register_global_func('tvm.rpc.server.workpath', lambda n: os.path.join({str(tmp_path)!r}, n), override=True)"
    )
    session.upload(b"1", "ours")
    session.get_function("tvm.rpc.server.upload")("theirs", b"2")
    assert sorted(os.listdir(tmp_path)) == session.listdir() == ["ours", "theirs"]
    assert session.get_function("tvm.rpc.server.listdir")("") == f"{tmp_path}/ours,{tmp_path}/theirs,"
    assert (session.download("theirs"), session.get_function("tvm.rpc.server.download")("ours")) == (b"2", b"1")
    session.remove("theirs")
    session.get_function("tvm.rpc.server.remove")("ours")
    assert os.listdir(tmp_path) == []


def test_a_failed_upload_leaves_the_old_file(session):
    session.upload(b"old", "file")
    session.get_function("execute")("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))")
    with pytest.raises(LimitError, match="File too large"):
        session.upload(bytes(8 << 20), "file")
    assert (session.listdir(), session.download("file")) == (["file"], b"old")


def test_a_failed_download_leaves_the_old_file(session, tmp_path):
    (tmp_path / "file").write_text("old")
    session.get_function("execute")(
        "from fleetrpc.common.wire.values import Stream\n"
        "def parts(): yield dict(name=''); yield bytes(1 << 20); raise OSError(28, 'No space')\n"
        "register_global_func('fleetrpc.download', lambda _: Stream(parts()), override=True)"
    )
    with pytest.raises(LimitError, match="worker w1"):
        session.download("file", to=tmp_path / "file")
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "old")


def test_a_missing_host_file_is_an_ordinary_error(session):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        session.upload("nowhere")
    assert session.listdir() == []
