"""Outputs beyond the tracker's limit wait on their worker."""

import io
import tarfile
import urllib.request

import pytest

from lab import TOKEN, WAIT_SECONDS, until

MAKES = "mkdir out; echo small > out/small; head -c {} /dev/zero > out/large; ln -s large out/link"


@pytest.fixture
def worker(lab):
    lab.start_tracker("--max-job-size", "1M")
    return lab.start_worker()


def finished(lab, size=3_000_000):
    job = lab.client.submit("board", ["sh", "-c", MAKES.format(size)], download=["out"])
    assert job.wait(WAIT_SECONDS)["state"] == "succeeded"
    return job


def kept_files(lab):
    return list(lab.folder.glob("work/*/kept-outputs/*"))


def test_they_are_fetched_from_the_worker_while_someone_else_has_it(lab, worker):
    job = finished(lab)
    assert "'out/large' (2.861 MiB) wait on worker w1 until" in lab.run("job", "show", job.id).out
    with lab.request():
        assert lab.run("job", "fetch", job.id).returncode == 0
    assert (lab.folder / "out/small").read_text() == "small\n"
    assert (lab.folder / "out/link").read_bytes() == bytes(3_000_000)


def test_the_route_gives_them_all_as_one_archive(lab, worker):
    address = f"http://{lab.address}/api/v1/jobs/{finished(lab).id}/outputs"
    with urllib.request.urlopen(
        urllib.request.Request(address, headers={"Authorization": f"Bearer {TOKEN}"})
    ) as answer:
        body = io.BytesIO(answer.read())
    with tarfile.open(fileobj=body) as archive:
        assert sorted(archive.getnames()) == ["out", "out/large", "out/link", "out/small"]


def test_while_the_worker_is_away_a_fetch_gets_the_rest_and_fails(lab, worker):
    job = finished(lab)
    worker.stop()
    lab.await_state("w1", "offline")
    done = lab.run("job", "fetch", job.id)
    assert done.returncode == 200
    assert "out/large" in done.err
    assert (lab.folder / "out/small").exists()
    lab.start_worker()
    assert "out/large" in job.fetch(lab.folder)


def test_a_later_job_gets_them_too(lab, worker):
    later = lab.client.submit("board", ["wc", "-c", "out/large"], after=finished(lab))
    assert list(later.logs(follow=True)) == [("stdout", "3000000 out/large\n")]


def test_they_are_deleted_with_their_job(lab, worker):
    first, second = finished(lab), finished(lab)
    first.delete()
    until(lambda: len(kept_files(lab)) == 1)
    assert "out/large" in second.fetch(lab.folder)


def test_if_they_are_gone_a_fetch_says_so(lab, worker):
    job = finished(lab)
    kept_files(lab)[0].unlink()
    assert "are missing from the --work-dir of w1" in lab.run("job", "fetch", job.id).err


def test_they_take_no_more_than_half_of_the_workers_disk(lab):
    lab.start_tracker("--max-job-size", "1M")
    lab.start_worker(under=lab.with_own_disk(lab.folder / "work", "size=20m"))
    kept, lost = finished(lab, 7_000_000), finished(lab, 7_000_000)
    assert "out/large" in kept.fetch(lab.folder / "kept")
    done = lab.run("job", "fetch", lost.id)
    assert done.returncode == 200
    assert "'out/large' (6.676 MiB) fit neither --max-job-size nor the worker's room" in done.err
    assert (lab.folder / "out/small").exists()


def test_once_a_borrowed_worker_has_left_they_are_shown_as_lost(lab):
    lab.start_tracker("--max-job-size", "1M")
    borrowed = lab.start_worker("w1", "--ephemeral")
    job = finished(lab)
    borrowed.terminate()
    until(lambda: not lab.client.workers())
    assert "were on w1, which has left the fleet" in lab.run("job", "show", job.id).out
