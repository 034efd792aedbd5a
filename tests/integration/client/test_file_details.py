"""Times, modes and links survive every way that files travel, in both directions."""

import os
import stat
from pathlib import Path

import pytest

from fleetrpc.client import PathError
from lab import FLEETRPC, WAIT_SECONDS, program

MOMENT = 1_600_000_000_123_456_789


@pytest.fixture
def tree(tmp_path):
    tree = tmp_path / "tree"
    (tree / "private").mkdir(0o700, parents=True)
    for name, mode in ("private/key", 0o600), ("shared", 0o666), ("libfoo.so.1", 0o4755):
        (tree / name).write_text(name)
        (tree / name).chmod(mode)
    (tree / "libfoo.so").symlink_to("libfoo.so.1")
    for number, path in enumerate([*tree.rglob("*"), tree]):
        os.utime(path, ns=(0, MOMENT + number), follow_symlinks=False)
    return tree


def details(tree):
    return {
        str(path.relative_to(tree)): (stat.filemode(path.lstat().st_mode).replace("s", "x"), path.lstat().st_mtime_ns)
        for path in [tree, *tree.rglob("*")]
    }


def by_session(lab, tree, to, cache=False):
    with lab.client.request("board") as session:
        session.upload(tree, cache=cache)
        session.download("tree", to=to / "tree")


def by_cache(lab, tree, to):
    by_session(lab, tree, to / "first", cache=True)
    (tree / "shared").write_text("so that one file is not cached")
    by_session(lab, tree, to, cache=True)


def by_run(lab, tree, to, *around):
    flags = "--key", "board", "--upload", tree, "--download", "tree"
    assert lab.run(*around, "run", *flags, "true", cwd=to).returncode == 0


def by_lease(lab, tree, to):
    by_run(lab, tree, to, "lease", "--key", "board", *FLEETRPC)


def by_job(lab, tree, to):
    job = lab.client.submit("board", ["true"], upload=[tree], download="tree")
    job.wait(WAIT_SECONDS)
    job.fetch(to)


@pytest.mark.parametrize("round_trip", [by_session, by_cache, by_run, by_lease, by_job])
def test_a_tree_comes_back_as_it_left(shared_lab, tree, tmp_path, round_trip):
    (back := tmp_path / "back").mkdir()
    round_trip(shared_lab, tree, back)
    assert details(back / "tree") == details(tree)
    assert os.readlink(back / "tree/libfoo.so") == "libfoo.so.1"
    assert not (back / "tree/libfoo.so.1").stat().st_mode & stat.S_ISUID


def test_make_rebuilds_what_is_stale(session, tmp_path):
    (tmp_path / "Makefile").write_text("test: main.c\n\tcp main.c test\n")
    (tmp_path / "test").write_text("old")
    os.utime(tmp_path / "test", (1000, 1000))
    (tmp_path / "main.c").write_text("new")
    session.upload(tmp_path, ".")
    session.run([program("make")])
    assert session.download("test") == b"new"


def test_a_link_stays_a_link_among_the_files_that_a_pattern_matches(shared_lab, tmp_path):
    script = "echo > libfoo.so.1; ln -s libfoo.so.1 libfoo.so"
    shared_lab.run("run", "--key", "board", "--download", "lib*", "sh", "-c", script, cwd=tmp_path)
    assert os.readlink(tmp_path / "libfoo.so") == "libfoo.so.1"


@pytest.fixture
def snapshot(tmp_path):
    (tmp_path / "snapshots/abc").mkdir(parents=True)
    (tmp_path / "blob").write_text("weights")
    (tmp_path / "snapshots/abc/model").symlink_to("../../blob")
    return tmp_path / "snapshots/abc"


def test_a_link_that_leads_out_is_sent_only_on_request(session, snapshot):
    with pytest.raises(PathError, match="follow_links"):
        session.upload(snapshot)
    session.upload(snapshot, follow_links=True)
    assert session.download("abc/model") == b"weights"


def test_commands_follow_links_on_request(shared_lab, snapshot):
    flags = "--key", "board", "--upload", snapshot, "--follow-links", "cat", "abc/model"
    assert shared_lab.run("run", *flags).out == "weights"
    assert shared_lab.run("job", "logs", "--follow", shared_lab.run("submit", *flags).out.strip()).out == "weights"


def test_a_file_that_vanishes_costs_a_download_only_itself(session, tmp_path, caplog):
    session.upload(bytes(64 << 20), "out/a-large")  # more than the sockets hold, so the next is not open yet
    session.upload(b"", "out/b-gone")
    session.upload(b"", "out/c-kept")
    gone = Path(session.get_function("evaluate")("os.path.abspath('out/b-gone')"))
    session.download("out", to=tmp_path, progress=lambda *_: gone.unlink(missing_ok=True))
    assert sorted(os.listdir(tmp_path)) == ["a-large", "c-kept"]
    assert "'b-gone' cannot be sent" in caplog.text


@pytest.mark.parametrize("pattern", ["out/*", "out/*/result"])
def test_a_later_download_does_not_write_through_an_earlier_ones_link(shared_lab, tmp_path, pattern):
    def run(pattern, script):
        shared_lab.run("run", "--key", "board", "--download", pattern, "sh", "-c", script, cwd=tmp_path)

    run("out/*", "mkdir -p out/run1; echo first > out/run1/result; ln -s run1 out/latest")
    run(pattern, "mkdir -p out/latest; echo second > out/latest/result")
    assert [(tmp_path / "out" / each / "result").read_text() for each in ("run1", "latest")] == ["first\n", "second\n"]
