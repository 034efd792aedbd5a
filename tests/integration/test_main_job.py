"""The README's main job, with TLS. `make matrix` runs it from the wheel on each Python."""

import platform

from guides import readme_program


def test_the_readmes_job_runs_with_tls(lab, monkeypatch):
    flags = lab.make_certificate()
    monkeypatch.setenv("FLEETRPC_TLS_CA", str(lab.ca))
    lab.start_tracker(*flags)
    worker = lab.start_worker(key="my-board")
    assert lab.run("run", "--key", "my-board", "--", "uname", "-m").out == f"{platform.machine()}\n"
    host = lab.python(readme_program(lab))
    assert host.wait() == 0, host.err
    assert host.out.startswith("42 ")
    assert "Warning" not in lab.tracker.err + worker.err + host.err
