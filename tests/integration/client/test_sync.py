import os
import subprocess

import pytest

from fleetrpc.client import MissingFileError, PathError
from fleetrpc.common.files.identity import is_settled
from lab import program, until


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "src"
    for name in "a", "b", "deep/c":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "link").symlink_to("a")
    until(lambda: is_settled((root / "deep/c").stat()))
    return root


def on_device(session, script):
    return session.run(["sh", "-c", script], check=True, text=True).stdout


def names(session):
    return on_device(session, "cd src; find . -mindepth 1 | cut -c3- | sort").split()


def identities(session, *files):
    return on_device(session, f"cd src; stat -c '%n %i %y %z' {' '.join(files)}")


def test_only_what_changed_is_sent_and_the_rest_is_not_touched(session, tree):
    assert sorted(session.sync(tree).sent) == ["src/a", "src/b", "src/deep/c", "src/link"]
    before = identities(session, "b", "deep/c", "link")
    (tree / "a").write_text("longer")
    assert session.sync(tree).sent == ["src/a"]
    assert session.download("src/a") == b"longer"
    assert identities(session, "b", "deep/c", "link") == before


def test_a_fresh_process_sends_nothing_again(session, tree):
    session.sync(tree)
    before = identities(session, "a", "deep/c")
    session.restart()
    assert session.sync(tree) == ([], [])
    assert identities(session, "a", "deep/c") == before


def test_a_change_that_keeps_the_size_and_the_time_is_sent(session, tree):
    session.sync(tree)
    status = (tree / "a").stat()
    (tree / "a").write_text("z")
    os.utime(tree / "a", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert session.sync(tree).sent == ["src/a"]


def test_a_change_on_the_device_is_undone(session, tree):
    session.sync(tree)
    on_device(session, "printf z > src/a; rm src/b")
    session.sync(tree)
    assert on_device(session, "cat src/a src/b") == "ab"


def test_a_new_mode_arrives_without_the_contents(session, tree):
    session.sync(tree)
    (tree / "a").chmod(0o755)
    assert session.sync(tree).sent == []
    assert on_device(session, "stat -c %a src/a") == "755\n"


def test_only_delete_removes_what_is_gone(session, tree):
    session.sync(tree)
    on_device(session, "touch beside; mkdir -p src/old/older; ln -s /etc src/outward")
    session.sync(tree)
    assert "old/older" in names(session)
    assert session.sync(tree, delete=True).deleted == ["src/old", "src/outward"]
    assert names(session) == ["a", "b", "deep", "deep/c", "link"]
    assert "beside" in session.listdir()


def test_what_is_ignored_is_neither_sent_nor_deleted(session, tree):
    (tree / ".fleetignore").write_text("*.o\n!keep.o\n/b\nout/\n")
    (tree / ".gitignore").write_text("a")
    for name in "x.o", "keep.o", "deep/b":
        (tree / name).touch()
    on_device(session, "mkdir -p src/out src/gone; touch src/out/built src/gone/y.o src/gone/y.c")
    session.sync(tree, delete=True, exclude=".*")
    assert names(session) == ["a", "deep", "deep/b", "deep/c", "gone", "gone/y.o", "keep.o", "link", "out", "out/built"]


def test_files_folders_and_links_can_take_each_others_places(session, tree):
    on_device(
        session, "mkdir -p src/a/old elsewhere; ln -s ../elsewhere src/deep; ln -s /etc/passwd src/b; touch src/link"
    )
    with pytest.raises(PathError, match="a folder has that name"):
        session.sync(tree)
    session.sync(tree, delete=True)
    assert on_device(session, "cat src/link src/b src/deep/c; ls elsewhere") == "abdeep/c"


def test_a_folder_that_is_missing_deletes_nothing(session, tree):
    with pytest.raises(MissingFileError, match="not a folder"):
        session.sync(tree / "typo", "src", delete=True)


def test_the_command_syncs_the_current_folder_into_a_held_lease(shared_lab, tree):
    lease = shared_lab.acquire()
    assert shared_lab.run("sync", "--lease", lease, ".", cwd=tree).out == "4 sent, 0 deleted\n"
    (tree / "b").unlink()
    assert shared_lab.run("sync", "--lease", lease, "--delete", ".", cwd=tree).out == "0 sent, 1 deleted\n"
    assert shared_lab.run("run", "--lease", lease, "ls").out.split() == ["a", "deep", "link"]
    shared_lab.client.release(lease)


def test_the_command_needs_a_lease(shared_lab, tree):
    assert "needs a lease" in shared_lab.run("sync", "--key", "board", tree).err


def test_a_file_does_not_replace_a_folder_that_holds_what_is_ignored(session, tree):
    on_device(session, "mkdir -p src/a; touch src/a/results.db")
    with pytest.raises(PathError, match="holds files that are ignored"):
        session.sync(tree, delete=True, exclude="*.db")
    assert "a/results.db" in names(session)


@pytest.mark.parametrize(
    "rules",
    [
        "* !*/ !*.md",
        "logs/** !logs/a",
        "docs/** !docs/**/ !docs/**/*.md",
        "*.c !docs",
        "logs/ !logs/a",
        "a /docs/b/ #a.c",
        "/* !/docs docs/*/",
        "**/b *.[ch]",
    ],
)
def test_what_is_ignored_is_what_git_ignores(session, tmp_path, rules):
    for name in "a.c", "logs/a", "logs/b", "docs/a.md", "docs/x.c", "docs/b/c.md", "docs/docs/a":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".fleetignore").write_text("\n".join(rules.split()))
    sent = session.sync(tmp_path, ".").sent
    listing = f"{program('git')} init -q && git ls-files --others --exclude-from .fleetignore"
    assert sorted(sent) == sorted(subprocess.check_output(listing, shell=True, cwd=tmp_path, text=True).split())


@pytest.mark.parametrize("pattern", ["/run1", "{tree}/run1", "../{name}/run1", "{name}/run1", "./run1/"])
def test_delete_spares_what_is_excluded_by_any_path(session, tree, pattern, monkeypatch):
    monkeypatch.chdir(tree)
    session.upload(b"weights", "copy/run1/checkpoint")
    session.sync(tree, "copy", delete=True, exclude=pattern.format(tree=tree, name=tree.name))
    assert session.listdir("copy/run1") == ["checkpoint"]


def test_an_ignore_file_above_the_folder_gets_a_warning_before_anything_is_deleted(session, tree, caplog):
    (tree.parent / ".fleetignore").write_text("*.ckpt")
    session.upload(b"weights", "copy/last.ckpt")
    session.sync(tree, "copy", delete=True)
    assert f"'copy/last.ckpt' will be deleted in spite of {tree.parent}/.fleetignore" in caplog.text


def test_a_pipe_is_left_out_with_a_note(session, tree, caplog):
    os.mkfifo(tree / "pipe")
    assert session.sync(tree, "copy").sent
    assert "'copy/pipe' is left out" in caplog.text


def test_an_upload_says_that_it_sends_what_is_ignored(session, tree, caplog):
    (tree / ".fleetignore").write_text(".env")
    (tree / ".env").touch()
    session.upload(tree, "copy")
    assert ".env" in session.listdir("copy")
    assert "'copy/.env' will be sent in spite of" in caplog.text
    assert "--fleetignore" in caplog.text
