"""The rules by which files and links travel, without a network."""

import io
import os
import time
from pathlib import Path

import pytest

from fleetrpc.client import LimitError, MissingFileError, PathError
from fleetrpc.common.files.archive import read_archive, write_archive
from fleetrpc.common.files.compat import links_as_copies
from fleetrpc.common.files.listing import Lister, list_tree
from fleetrpc.common.files.receiving import write_files
from fleetrpc.common.files.transfer import read_files
from fleetrpc.common.paths import confine


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree/lib").mkdir(parents=True)
    (tmp_path / "tree/lib/file").write_text("contents")
    return tmp_path / "tree"


def write(parts, folder):
    return write_files(parts, lambda entry: confine(folder, entry.name))


def sent(tree, ignores=None, **options):
    lister = Lister(**options)
    lister.add_tree(tree, "copy", ignores=ignores)
    write(read_files(lister.finish()), tree.parent)
    return tree.parent / "copy"


@pytest.mark.parametrize("text", ["lib/file", "./lib/file", "lib", "lib/", ".", "not-built-yet", "lib64/file"])
def test_a_relative_link_inside_the_tree_stays_a_link(tree, text):
    (tree / "lib64").symlink_to("lib")
    os.symlink(text, tree / "link")
    assert os.readlink(sent(tree) / "link") == text


@pytest.mark.parametrize("text", ["{tree}/lib/file", "../tree/lib/file", "lib/../lib/file", "excluded"])
def test_a_link_that_would_break_becomes_a_copy(tree, text):
    (tree / "excluded").write_text("contents")
    (tree / "link").symlink_to(text.format(tree=tree))
    copy = sent(tree, ignores=lambda name, _: name.endswith("excluded")) / "link"
    assert not copy.is_symlink()
    assert copy.read_text() == "contents"


@pytest.mark.parametrize(
    "links",
    [
        [("a", "/etc")],
        [("a", "..")],
        [("deep/a", "../..")],
        [("a", "."), ("a/b", "..")],
        [("a", "later/.."), ("later", ".")],
        [("a", "users-own/secret")],
    ],
)
def test_a_link_that_leads_out_is_never_made(tmp_path, links):
    (folder := tmp_path / "folder").mkdir()
    (folder / "users-own").symlink_to(tmp_path)
    with pytest.raises(PathError, match="refused"):
        write([{"name": name, "link": text} for name, text in links], folder)
    assert all(each.resolve() == folder for each in folder.iterdir() if each.name != "users-own")


def test_a_folder_takes_the_place_of_an_earlier_link(tree):
    (tree / "other").symlink_to("lib")
    sent(tree)
    (tree / "other").unlink()
    (tree / "other").mkdir()
    (tree / "other/file").write_text("other")
    assert (sent(tree) / "lib/file").read_text() == "contents"


def test_special_mode_bits_are_dropped_by_the_receiver(tmp_path):
    write([{"name": "file", "mode": 0o7755}], tmp_path)
    assert (tmp_path / "file").stat().st_mode & 0o7777 == 0o755


def test_a_folder_that_exists_keeps_its_mode(tree):
    (tree.parent / "copy/lib").mkdir(0o700, parents=True)
    assert (sent(tree) / "lib").stat().st_mode & 0o777 == 0o700


def test_a_users_own_link_to_a_folder_is_followed(tree):
    (tree.parent / "copy/store").mkdir(parents=True)
    (tree.parent / "copy/lib").symlink_to("store")
    assert (sent(tree) / "store/file").read_text() == "contents"


def test_a_link_that_meets_a_folder_fills_it(tree):
    (tree / "latest").symlink_to("lib")
    (tree.parent / "copy/latest").mkdir(parents=True)
    assert (sent(tree) / "latest/file").read_text() == "contents"


def replaced(folder, contents, modified):
    write([{"name": "file", "modified": modified}, contents], folder)
    return (folder / "file").stat().st_mtime_ns


def test_an_older_file_that_replaces_another_looks_newer_than_what_was_built_from_that(tmp_path):
    replaced(tmp_path, b"first", 2000)
    (tmp_path / "built").touch()
    assert replaced(tmp_path, b"second", 1000) > (tmp_path / "built").stat().st_mtime_ns


def test_a_file_of_the_same_size_never_replaces_another_within_its_second(tmp_path):
    now = time.time_ns()
    assert replaced(tmp_path, b"1", now) // 10**9 < replaced(tmp_path, b"2", now + 1) // 10**9


def test_a_file_that_is_sent_again_unchanged_keeps_its_time(tmp_path):
    assert [replaced(tmp_path, b"same", 1000) for _ in range(2)] == [1000, 1000]


def test_a_file_that_was_edited_since_keeps_its_own_time(tmp_path):
    replaced(tmp_path, b"first", 1000)
    edited = time.time_ns() + 5 * 10**9
    assert replaced(tmp_path, b"other", edited) == edited


def test_a_file_that_grew_since_it_was_listed_arrives_whole(tree, tmp_path):
    listing = list_tree(tree, "copy")
    (tree / "lib/file").write_text("longer contents")
    write(read_files(listing), tmp_path)
    assert (tmp_path / "copy/lib/file").read_text() == "longer contents"


def test_a_file_that_is_cut_short_on_its_way_is_an_error(tree):
    os.utime(tree / "lib/file", (0, 0))
    parts = read_files(list_tree(tree / "lib/file", "file"))
    next(parts)
    (tree / "lib/file").write_text("")
    with pytest.raises(PathError, match="cut short"):
        list(parts)


def test_a_file_that_vanishes_fails_an_upload_by_name(tree):
    listing = list_tree(tree, "out")
    (tree / "lib/file").unlink()
    with pytest.raises(MissingFileError, match="out/lib/file"):
        list(read_files(listing))


def test_a_file_that_vanishes_costs_an_archive_only_itself(tree):
    listing, archive = list_tree(tree, "out"), io.BytesIO()
    (tree / "lib/file").unlink()
    assert write_archive(listing, archive, OSError) == ["'out/lib/file' cannot be sent: No such file or directory"]
    assert [part["name"] for part in read_archive(archive)] == ["out", "out/lib"]


def test_links_become_copies_for_a_released_peer(tree, tmp_path):
    for name, text in ("lib64", "lib"), ("alias", "lib64/file"), ("loop", "."), ("dangling", "nothing"):
        (tree / name).symlink_to(text)
    write(read_files(links_as_copies(list_tree(tree, "copy"))), tmp_path)
    files = {str(path.relative_to(tmp_path)) for path in Path(tmp_path, "copy").rglob("*") if path.is_file()}
    assert files == {"copy/lib/file", "copy/lib64/file", "copy/alias"}


def test_links_that_would_multiply_without_end_are_refused(tree):
    for level in range(30):
        (tree / str(level)).mkdir()
        for name in "ab":
            (tree / str(level) / name).symlink_to(f"../{level - 1}" if level else "../lib")
    with pytest.raises(LimitError):
        links_as_copies(list_tree(tree, "copy"), most_bytes=1 << 20)


def test_a_time_that_a_32_bit_system_cannot_hold_becomes_the_nearest(tmp_path, monkeypatch, caplog):
    def utime_of_32_bits(path, *, ns):
        if ns[1] >= 2**31 * 10**9:
            raise OverflowError("timestamp out of range for platform time_t")
        utime(path, ns=ns)

    utime = os.utime
    monkeypatch.setattr(os, "utime", utime_of_32_bits)
    write_files([{"name": "late", "size": 1, "modified": 2**32 * 10**9}, b"x"], lambda entry: tmp_path / entry.name)
    assert (tmp_path / "late").stat().st_mtime == 2**31 - 1
    assert "2038" in caplog.text
