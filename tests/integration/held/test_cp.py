"""`fleetrpc cp` has scp's habits, which are those of `cp -r`."""

import os
import subprocess
from pathlib import Path

import pytest

from lab import FLEETRPC

CASES = [
    "file new",
    "file folder",
    "file folder/",
    "file other",
    "tree new",
    "tree folder",
    "tree/ folder",
    "tree/. folder",
    "file tree folder",
    "tree/*.txt folder",
    "file .",
    "file tree new",
    "nothing folder",
    "tree other",
    "file other/",
]


def fill(source, dest):
    for name in "file", "tree/a.txt", "tree/b.txt", "tree/.hidden.txt", "tree/inner/c":
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    (dest / "folder").mkdir(parents=True)
    (dest / "other").write_text("old")


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.fixture
def session(shared_lab):
    lease = shared_lab.acquire()
    with shared_lab.attach(lease) as session:
        yield session
    shared_lab.client.release(lease)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_upload", [True, False])
def test_it_does_what_cp_does(shared_lab, session, tmp_path, case, is_upload):
    *sources, dest = case.split()
    fill(tmp_path / "source", tmp_path / "expected")
    local = subprocess.run(f"cp -r {' '.join(sources)} ../expected/{dest}", shell=True, cwd=tmp_path / "source")
    device = Path(session.run(["pwd"], text=True).stdout.strip())
    source, result = (tmp_path / "host", device) if is_upload else (device, tmp_path / "host")
    fill(source, result)
    words = [*sources, f":{dest}"] if is_upload else [*(f"':{each}'" for each in sources), dest]
    command = " ".join([*FLEETRPC, "cp", "-r", "--lease", session.lease_id, *words])
    done = shared_lab.spawn("sh", "-c", command, cwd=tmp_path / "host")
    assert done.wait() == (local.returncode and 2), done.err
    assert contents(result) == contents(tmp_path / "expected")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "b"], "a leading colon must mark"),
        ([":a", ":b"], "a leading colon must mark"),
        ([":/etc/passwd", "."], "must be relative"),
        (["--exclude", "x", ":a", "."], "only for what goes to the device"),
    ],
)
def test_a_mistake_is_named(shared_lab, session, words, message):
    done = shared_lab.run("cp", "--lease", session.lease_id, *words)
    assert done.returncode == 2
    assert message in done.err


def test_a_pipe_is_written_into_and_not_replaced(shared_lab, session, tmp_path):
    session.upload(b"contents", "file")
    os.mkfifo(pipe := tmp_path / "pipe")
    copying = shared_lab.fleetrpc("cp", "--lease", session.lease_id, ":file", pipe)
    assert pipe.read_bytes() == b"contents"
    assert copying.wait() == 0
    assert pipe.is_fifo()


def test_a_link_is_written_through(session, tmp_path):
    session.upload(b"contents", "file")
    (tmp_path / "link").symlink_to("target")
    session.download("file", tmp_path / "link")
    assert (tmp_path / "target").read_text() == "contents"
