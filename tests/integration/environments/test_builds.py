"""Builds that are stopped, shared, evicted and kept apart."""

import os
import signal

import pytest

from fleetrpc.client import RefusedError, SessionTimeoutError
from guest import UID, start_isolated
from lab import inside, is_alive, until
from wheels import make_source_package, make_wheel, only_from

HANGS_ONCE = "test -e {0} || {{ echo $$ > {0}.new; mv {0}.new {0}; exec sleep 600; }}"


def entries(lab, folder=None):
    found = (folder or lab.folder / "cache").glob("environments/*-*")
    return [each for each in found if not each.name.startswith("downloads")]


def use(client, *packages, **options):
    """Returns True if the environment had to be built."""
    progress = []
    with client.request("board", packages=packages, output=lambda _, text: progress.append(text), **options) as session:
        session.run(["python", "-c", f"import {', '.join(packages)}"], check=True)
    return "builds the environment, which" in "".join(progress)


@pytest.fixture
def hanging(lab, index):
    """The package `slow` hangs in its first build. This waits for that, and gives the build's process."""
    make_source_package(index, "slow", HANGS_ONCE.format(mark := lab.folder / "building"))
    return lambda: int(until(lambda: mark.exists() and mark.read_text()))


def test_ctrl_c_stops_a_build_and_leaves_nothing_of_it(lab, index, hanging):
    lab.start_worker(env=only_from(index))
    process = lab.fleetrpc("run", "--key", "board", "--package", "slow", "true")
    build = hanging()
    assert process.stop(signal.SIGINT) == 130
    lab.await_state("w1", "free")
    assert not is_alive(build)
    assert entries(lab) == []


def test_a_build_counts_towards_the_time_but_is_not_idle(lab, index, hanging):
    lab.start_worker("w1", "--idle-timeout", "1", env=only_from(index))
    with pytest.raises(SessionTimeoutError, match="passed its limit of 3 s"):
        lab.request(packages=["slow"], session_timeout=3)


def test_a_job_can_be_cancelled_while_it_builds(lab, index, hanging):
    lab.start_worker(env=only_from(index))
    job = lab.client.submit("board", ["true"], packages=["slow"])
    build = hanging()
    job.cancel()
    lab.await_state("w1", "free")
    assert not is_alive(build)


def test_a_build_whose_worker_was_killed_is_not_taken_for_whole(lab, index, hanging):
    worker = lab.start_worker(env=only_from(index))
    process = lab.fleetrpc("run", "--key", "board", "--package", "slow", "python", "-c", "import slow; print('whole')")
    hanging()
    worker.stop()
    lab.await_state("w1", "offline")
    lab.start_worker(env=only_from(index), state=None)
    process.says("whole")
    until(lambda: len(entries(lab)) == 1)


def test_a_build_that_fills_the_disk_leaves_it_empty(lab, index):
    make_wheel(index, "huge", files={"huge/zeros": bytes(6_000_000)})
    worker = lab.start_worker(env=only_from(index), under=lab.with_own_disk(lab.folder / "cache", "size=8m"))
    with pytest.raises(RefusedError, match="disk is full"):
        use(lab.client, "huge")
    lab.await_state("w1", "free")
    assert list(inside(worker, lab.folder / "cache").glob("environments/*-*")) == []
    assert use(lab.client, "alpha")


def test_workers_of_one_host_build_once(lab, index):
    make_source_package(index, "counted", f"echo built >> {lab.folder}/builds")
    lab.start_workers(2, env=only_from(index))
    with lab.client.request_many("board", 2, packages=["counted"]) as sessions:
        assert [each.run(["counted"]).returncode for each in sessions] == [0, 0]
    assert (lab.folder / "builds").read_text() == "built\n"
    assert len(entries(lab)) == 1


def test_each_user_has_their_own(lab, index):
    lab.start_worker(env=only_from(index))
    ann, bob = (lab.connect(token=lab.token(name)) for name in ("ann", "bob"))
    assert [use(each, "alpha") for each in (ann, bob, ann)] == [True, True, False]


def test_old_environments_go_but_not_one_in_use(lab, index):
    holder, _ = lab.start_workers(2, "--cache-size", "1KiB", env=only_from(index))
    lease = lab.acquire(name="w1", packages=["alpha"])
    holder.stop()
    assert use(lab.client, "beta")
    assert use(lab.client, "gamma")
    until(lambda: len(entries(lab)) == 2)
    assert not use(lab.client, "gamma")
    lab.start_worker(env=only_from(index), state="busy")
    session = lab.attach(lease)
    assert session.run(["alpha"]).stdout.startswith(b"2.0")
    assert session.remote(lambda: __import__("alpha").version)() == "2.0"


def test_a_tracker_that_was_away_learns_the_versions(lab, index):
    lab.start_worker(env=only_from(index))
    session = lab.request(packages=["alpha"])
    lab.restart_tracker()
    lab.await_state("w1", "busy")
    until(lambda: lab.api(f"leases/{session.lease_id}")["environment"])
    session.close()
    lab.await_end(session.lease_id)
    lab.tracker.stop(signal.SIGTERM)
    lab.restart_tracker()
    assert lab.api(f"leases/{session.lease_id}")["environment"]["packages"] == ["alpha==2.0"]


def test_only_workers_that_can_make_one_are_matched(lab, index):
    lab.start_worker("w1", hidden=["uv"])
    with pytest.raises(RefusedError, match=r"install fleetrpc\[environments\] on them"):
        lab.request(packages=["alpha"])
    lab.start_worker("w2", env=only_from(index))
    assert lab.request(packages=["alpha"]).worker == "w2"


def test_pips_file_names_the_index(lab, index):
    (lab.folder / "pip.conf").write_text(f"[global]\nno-index = true\n[install]\nfind-links =\n  /none\n  {index}\n")
    lab.start_worker(env={"PIP_CONFIG_FILE": str(lab.folder / "pip.conf"), "PIP_FIND_LINKS": ""})
    assert use(lab.client, "gamma")


def test_uvs_own_settings_come_before_pips(lab, index):
    make_wheel(lab.folder / "other", "alpha", "3.0")
    (lab.folder / "uv").mkdir()
    (lab.folder / "uv" / "uv.toml").write_text(f'no-index = true\nfind-links = ["{lab.folder}/other"]')
    pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_INDEX_URL": "http://127.0.0.1:9"}
    lab.start_worker(env={"XDG_CONFIG_HOME": str(lab.folder), **pip})
    assert lab.request(packages=["alpha"]).run(["alpha"]).stdout.startswith(b"3.0")


def test_an_index_that_does_not_answer_is_named(lab):
    pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_INDEX_URL": "http://127.0.0.1:9"}
    lab.start_worker(env={**pip, "UV_HTTP_RETRIES": "0"})
    with pytest.raises(RefusedError, match=r"Failed to fetch.*127.0.0.1:9(.|\n)*its index can be reached"):
        lab.request(packages=["alpha"])


class TestWithASessionUser:
    @pytest.fixture
    def start(self, lab, index):
        """The index is in /run, since the lease has a /tmp of its own."""
        make_source_package(index, "nosy", "id -u > $HOME/builder; setsid sleep 600 > /dev/null 2>&1 &")

        def start(**options):
            worker = start_isolated(lab, env=only_from("/run/index"), **options)
            inside(worker, "/run/index").mkdir()
            for each in index.iterdir():
                inside(worker, f"/run/index/{each.name}").write_bytes(each.read_bytes())
            return worker

        return start

    def test_a_build_runs_as_the_user_and_leaves_no_process(self, lab, start):
        start()
        session = lab.request(packages=["nosy"])
        assert session.run(["sh", "-c", "cat ~/builder; cat /proc/*/comm | grep sleep"]).stdout == b"%d\n" % UID

    def test_a_lease_cannot_change_its_packages_nor_see_any_others(self, lab, start):
        start()
        session = lab.request(packages=["alpha"])
        errors = session.run(["sh", "-c", "cd /run/fleetrpc; chmod u+w packages; ls store downloads"], text=True)
        assert "Read-only file system" in errors.stderr
        assert "'store': Permission denied" in errors.stderr
        assert errors.stdout == "downloads:\n"
        session.close()
        assert lab.request().run(["ls", "/run/fleetrpc/packages/shared"]).returncode

    def test_a_job_and_pip_work(self, lab, start):
        start()
        job = lab.client.submit("board", ["sh", "-c", "pip install -q gamma; pip freeze"], packages=["alpha"])
        assert "".join(text for kind, text in job.logs(follow=True) if kind == "stdout") == "alpha==2.0\ngamma==1.0\n"

    def test_a_held_lease_keeps_its_environment_over_a_restart(self, lab, start):
        worker = start()
        lease = lab.acquire(packages=["alpha"])
        worker.stop()
        lab.await_state("w1", "offline")
        start(state="busy")
        assert lab.attach(lease).remote(lambda: __import__("alpha").version)() == "2.0"
