"""Generated trees travel by every route, and must arrive as rsync leaves them."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import trees
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from trees import apply, describe

from fleetrpc.client import PathError
from lab import WAIT_SECONDS, program

EXAMPLES = int(os.environ.get("EXAMPLES", 20))
EXACT = "--archive", "--modify-window=-1"  # or times that lie in one second pass for the same
TICK_SECONDS = 0.06  # after which a file's stamp is trusted, and so could be trusted wrongly


def examples(share=1):
    return settings(max_examples=int(share * EXAMPLES), suppress_health_check=list(HealthCheck))


def rsync(source, copy, *flags):
    subprocess.run([program("rsync"), *EXACT, *flags, f"{source}/", copy], check=True, capture_output=True)


def rsync_excluding(source, copy, exclude, *flags):
    """A pattern sees the folder's own name, as in `rsync FOLDER`, but a leading slash stands for its top."""
    rules = [f"--exclude=/{source.name}{each}" if each.startswith("/") else f"--exclude={each}" for each in exclude]
    command = program("rsync"), *EXACT, *flags, f"--include=/{source.name}", *rules, source, copy.parent
    subprocess.run(command, check=True, capture_output=True)


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def held(lab):
    """A session, and its folder, which is on this machine."""
    lease = lab.acquire()
    try:
        with lab.attach(lease) as session:
            yield session, Path(session.run(["pwd"], text=True).stdout.strip())
    finally:
        lab.client.release(lease)


def by_upload(lab, source, copy, **options):
    with held(lab) as (session, device):
        session.upload(source, "tree", **options)
        rsync(device / "tree", copy)


def by_cache(lab, source, copy, **options):
    by_upload(lab, source, copy.with_name("first"), cache=True, **options)
    by_upload(lab, source, copy, cache=True, **options)


def by_sync(lab, source, copy, **options):
    with held(lab) as (session, device):
        session.sync(source, "tree", **options)
        rsync(device / "tree", copy)


def by_download(lab, source, copy):
    with held(lab) as (session, device):
        rsync(source, device / "tree")
        session.download("tree", copy)


def by_cp(lab, source, copy, exclude=()):
    with held(lab) as (session, _):
        for words in [*(f"--exclude={each}" for each in exclude), source, ":tree"], [":tree", copy]:
            done = lab.run("cp", "--lease", session.lease_id, *words)
            assert done.returncode == 0, done.err


def by_job(lab, source, copy, **options):
    job = lab.client.submit("board", ["true"], upload=[(source, copy.name)], download=[copy.name], **options)
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"
    job.fetch(copy.parent)


def by_cached_job(lab, source, copy):
    for folder in copy.with_name("first"), copy:
        by_job(lab, source, folder, cache=True)


def check_route(lab, route, tree, exclude=()):
    with scratch() as folder:
        apply(folder / "source", tree)
        assume(not trees.has_loop(folder / "source"))  # which is refused
        rsync_excluding(folder / "source", expected := folder / "expected/source", exclude)
        route(lab, folder / "source", folder / "copy", **{"exclude": exclude} if exclude else {})
        assert describe(folder / "copy", is_fresh=True) == describe(expected, is_fresh=True)


@pytest.mark.parametrize("route", [by_upload, by_cache, by_sync, by_download, by_job, by_cached_job])
@examples(0.5)
@given(trees.trees)
def test_a_tree_arrives_as_it_is(shared_lab, route, tree):
    check_route(shared_lab, route, tree)


@pytest.mark.parametrize("route", [by_upload, by_sync, by_job])
@examples()
@given(trees.trees_without_links, st.lists(trees.patterns(), min_size=1, max_size=2))
def test_a_pattern_excludes_what_it_does_in_rsync(shared_lab, route, tree, exclude):
    check_route(shared_lab, route, tree, exclude)


@examples(0.2)
@given(trees.trees, trees.trees_without_links, st.lists(trees.patterns(), max_size=1))
def test_cp_agrees(shared_lab, with_links, without, exclude):
    check_route(shared_lab, by_cp, without if exclude else with_links, exclude)


@examples()
@given(trees.trees_without_links, st.lists(st.tuples(st.sampled_from(["", "", "!"]), trees.patterns()), max_size=4))
def test_an_ignore_file_leaves_out_what_it_does_in_git(shared_lab, tree, rules):
    with scratch() as folder:
        apply(source := folder / "source", tree)
        (source / ".fleetignore").write_text("".join(f"{sign}{pattern}\n" for sign, pattern in rules))
        git = program("git"), f"--git-dir={folder}/git", "--work-tree=."
        subprocess.run([*git, "init", "-q"], cwd=source, check=True)
        listing = [*git, "ls-files", "-z", "--others", "--exclude-from=.fleetignore"]
        expected = set(subprocess.check_output(listing, cwd=source, text=True).split("\0")[:-1])
        by_upload(shared_lab, source, folder / "uploaded", fleetignore=True)
        by_sync(shared_lab, source, folder / "synced")
        for copy in folder / "uploaded", folder / "synced":
            assert {name for name, node in describe(copy).items() if node[0] != "folder"} == expected


rounds = st.fixed_dictionaries(dict.fromkeys(["host", "device", "host meanwhile", "device meanwhile"], trees.edits))


@examples()
@given(trees.trees_without_links, st.lists(rounds, min_size=1, max_size=2), st.lists(trees.patterns(), max_size=1))
def test_sync_undoes_edits_on_either_side_at_any_moment(shared_lab, tree, all_edits, exclude):
    """A sync that is disturbed may fail or fall short. The next one must put everything right."""

    def disturb(done, total):
        if done == total and meanwhile:
            time.sleep(TICK_SECONDS)  # so that the device has written the files before the last
            for place, edits in meanwhile:
                apply(place, edits)
            meanwhile.clear()

    with scratch() as folder, held(shared_lab) as (session, device):
        source, copy = folder / "source", device / "tree"
        apply(source, tree)
        for number, edits in enumerate(all_edits):
            apply(source, [*edits["host"], (("~last",), trees.File(bytes([number]) * trees.LARGE, 0o644, 0))])
            apply(copy, edits["device"])
            time.sleep(TICK_SECONDS)
            meanwhile = [(source, edits["host meanwhile"]), (copy, edits["device meanwhile"])]
            with contextlib.suppress(PathError, OSError):
                session.sync(source, "tree", delete=True, exclude=exclude, progress=disturb)
            rsync(copy, expected := folder / f"expected-{number}/source", "--mkpath")
            try:
                rsync_excluding(source, expected, exclude, "--checksum", "--delete")
            except subprocess.CalledProcessError:  # a file is to replace a folder that holds what is excluded
                with pytest.raises(PathError, match="it holds files that are ignored"):
                    session.sync(source, "tree", delete=True, exclude=exclude)
                return
            session.sync(source, "tree", delete=True, exclude=exclude)
            assert describe(copy) == describe(expected)
