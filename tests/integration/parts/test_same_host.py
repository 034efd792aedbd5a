"""--same-host: one lease of several workers."""

import os
import signal

import pytest

from fleetrpc.client import ConfigError, LeaseRevokedError, LimitError, RefusedError, WaitTimeoutError, WorkerLostError
from lab import Lab, leave_out, until

GPUS = "printenv", "CUDA_VISIBLE_DEVICES"


def start(lab, name, *flags, host="a", **options):
    return lab.start_worker(name, "--label", f"host={host}", "--env", f"CUDA_VISIBLE_DEVICES={name}", *flags, **options)


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    """Two workers of one host, each with a CPU of its own, and one of another."""
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        leave_out("this machine has one CPU")
    lab = Lab(tmp_path_factory.mktemp("lab"))
    start(lab, "alone", host="b")
    start(lab, "w1", "--cpus", cpus[0])
    start(lab, "w2", "--cpus", cpus[1])
    yield lab
    lab.close()


def all_free(lab):
    until(lambda: {each["state"] for each in lab.client.workers()} == {"free"}, "all to be free")


def test_a_command_runs_once_with_all_their_gpus_and_cpus(shared_lab):
    script = "echo $CUDA_VISIBLE_DEVICES $(nproc) $TVM_NUM_THREADS"
    assert shared_lab.run("run", "--key", "board", "--same-host", 2, "sh", "-c", script).out == "w1,w2 2 2\n"


def test_calls_have_them_too_and_the_next_lease_has_not(shared_lab):
    def devices():
        return os.environ["CUDA_VISIBLE_DEVICES"], len(os.sched_getaffinity(0))

    with shared_lab.client.request("board", same_host=2) as session:
        assert session.remote(devices)() == ("w1,w2", 2)
    with shared_lab.client.request(name="w1") as session:
        assert session.remote(devices)() == ("w1", 1)
        assert session.run(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $(nproc)"]).stdout == b"w1 1\n"


def test_a_job_has_them(shared_lab):
    job = shared_lab.client.submit("board", GPUS, same_host=2)
    assert list(job.logs(follow=True)) == [("stdout", "w1,w2\n")]
    all_free(shared_lab)


def test_each_worker_is_busy_and_has_a_record(shared_lab):
    with shared_lab.client.request("board", same_host=2) as session:
        assert [each["name"] for each in shared_lab.client.workers(state="busy")] == ["w1", "w2"]
    all_free(shared_lab)
    part, lead = shared_lab.client.leases(limit=2)
    assert (lead["id"], lead["parts"]) == (session.lease_id, ["w2"])
    assert (part["worker"], part["part_of"], part["outcome"]) == ("w2", session.lease_id, "released")


def test_a_held_one_is_extended_shared_and_released_as_one(shared_lab):
    lease = shared_lab.acquire(same_host=2)
    (part,) = [each["id"] for each in shared_lab.client.leases(state="current") if each["part_of"]]
    assert shared_lab.client.extend(part, 600) > 1000
    shared_lab.client.share(lease, "bob")
    with shared_lab.connect(token=shared_lab.token("bob")) as bob, bob.attach(lease) as session:
        assert session.run(GPUS).stdout == b"w1,w2\n"
    shared_lab.client.release(lease)
    all_free(shared_lab)


def test_it_counts_for_each_against_a_limit(shared_lab):
    with shared_lab.connect(token=shared_lab.token("ann", max_devices=2)) as ann:
        with pytest.raises(RefusedError, match="limit of devices is 2"):
            ann.request("board", same_host=3)
        with ann.request("board", same_host=2), pytest.raises(WaitTimeoutError, match="limit of devices is 2"):
            ann.request(name="alone", wait_timeout=0.2)


def test_workers_of_different_hosts_are_not_joined(shared_lab):
    with pytest.raises(WaitTimeoutError, match="fewer workers are in service on any one host than the 3"):
        shared_lab.client.request("board", same_host=3, wait_timeout=0.2)


def test_one_named_worker_cannot_be_several(shared_lab):
    with pytest.raises(ConfigError, match="needs a key"):
        shared_lab.client.request(name="w1", same_host=2)


def test_a_drain_of_one_part_ends_all(shared_lab):
    with shared_lab.client.request("board", same_host=2) as session:
        shared_lab.client.drain("w2", "a fan has failed", deadline=0)
        with pytest.raises(LeaseRevokedError, match=r"its part on w2 has ended: .*a fan has failed"):
            session.run(["sleep", "600"])
    shared_lab.client.resume("w2")
    all_free(shared_lab)


def test_the_command_waits_for_every_parts_hook(lab):
    start(lab, "w1")
    start(lab, "w2", "--before-lease", "sleep 0.5; touch reset")
    assert lab.request(same_host=2).run(["test", "-e", lab.folder / "reset"]).returncode == 0


def test_parts_are_freed_when_their_lead_is_killed(lab):
    lead, _ = start(lab, "w1"), start(lab, "w2")
    session = lab.request(same_host=2)
    lead.stop()
    with pytest.raises(WorkerLostError):
        session.run(["true"])
    lab.await_state("w2", "free")


def test_parts_are_kept_while_their_lead_is_only_frozen(lab):
    lead, _ = start(lab, "w1"), start(lab, "w2")
    lease = lab.request(same_host=2).lease_id
    lead.send_signal(signal.SIGSTOP)
    lab.await_state("w1", "offline")
    with pytest.raises(WaitTimeoutError):
        lab.request(name="w2", wait_timeout=2)
    lead.send_signal(signal.SIGCONT)
    lab.await_end(lease)
    lab.await_state("w2", "free")


def test_a_held_one_outlasts_a_restart_of_everything(lab):
    workers = start(lab, "w1"), start(lab, "w2")
    lease = lab.acquire(same_host=2)
    lab.restart_tracker(meanwhile=lambda: [each.stop() for each in workers])
    start(lab, "w2", state="busy")
    start(lab, "w1", state="busy")
    assert lab.attach(lease).run(GPUS).stdout == b"w1,w2\n"
    lab.client.release(lease)
    all_free(lab)


def test_the_shortest_limit_of_its_workers_bounds_a_lease(lab, caplog):
    start(lab, "w1")
    start(lab, "w2", "--max-session-time", 100)
    lease = lab.acquire(600, same_host=2)
    assert "--max-session-time" in caplog.text
    with pytest.raises(LimitError, match="the limit is 100 s"):
        lab.client.extend(lease, 60)


def test_a_lease_with_a_drained_part_cannot_be_extended(lab):
    start(lab, "w1")
    start(lab, "w2")
    lease = lab.acquire(same_host=2)
    lab.client.drain("w2")
    with pytest.raises(RefusedError, match=r"w2, .* is drained"):
        lab.client.extend(lease, 60)
