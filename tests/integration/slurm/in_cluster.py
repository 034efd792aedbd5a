"""Runs inside cluster.sh. test_slurm.py starts it."""

import subprocess

from lab import REPOSITORY, TOKEN, until

LONG_SECONDS = 150  # Slurm looks at time limits every 30 s


def slurm(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def state_of(allocation):
    return slurm("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", allocation)


def test_work_finishes_while_allocations_start_expire_and_are_cancelled(lab):
    lab.start_tracker()
    (lab.folder / "token").write_text(TOKEN)
    environment = lab.environment(**lab.without(lab.hidden), TMPDIR=str(lab.folder), FLEETRPC_TOKEN="")

    def allocate(*options, idle="10m"):
        flags = "--key", "node", "--token-file", lab.folder / "token", "--exit-when-idle", idle
        script = REPOSITORY / "deploy/slurm/workers.sbatch"
        return slurm("sbatch", "--parsable", *options, script, *flags, env=environment, cwd=lab.folder)

    def await_work_on(*workers):
        for name in workers:
            until((lab.folder / f"slurm-{name}").exists, f"work on {name}", LONG_SECONDS)

    # It runs until Slurm ends it, or until the last allocation has come.
    script = f"touch {lab.folder}/$FLEETRPC_WORKER_NAME; until [ -e {lab.folder}/go ]; do sleep 0.1; done"

    def item(session, number):
        return number, session.run(["sh", "-c", script]).returncode

    job = lab.client.submit("node", ["sh", "-c", script], priority=2, retries=5)
    with lab.client.pool("node", retries=5) as pool:
        items = [pool.submit(item, number) for number in range(12)]

        cancelled = allocate("--cpus-per-task=2", "--time=60")
        await_work_on(f"{cancelled}-1", f"{cancelled}-2")
        slurm("scancel", cancelled)
        until(lambda: state_of(cancelled) == "CANCELLED")

        expiring = allocate("--cpus-per-task=2", "--time=60")
        await_work_on(f"{expiring}-1", f"{expiring}-2")
        slurm("scontrol", "update", f"JobId={expiring}", "TimeLimit=5")  # which is inside the script's warning
        until(lambda: [each["stopping"] for each in lab.client.workers()] == [True, True], "the warning", LONG_SECONDS)
        slurm("scontrol", "update", f"JobId={expiring}", "EndTime=now+2")
        until(lambda: state_of(expiring) == "TIMEOUT", "the time limit", LONG_SECONDS)

        (lab.folder / "go").touch()
        last = allocate("--time=60", idle=3)
        assert [each.result(LONG_SECONDS) for each in items] == [(number, 0) for number in range(12)]

    assert [each["result"]["outcome"] for each in job.wait()["attempts"]] == ["lost", "lost", "exited"]
    until(lambda: state_of(last) == "COMPLETED", "the idle allocation to be given back")
    assert lab.client.workers() == []
