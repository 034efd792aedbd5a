"""The variables that sessions and their commands get."""

import os
import re
import subprocess
import sys

import pytest

from fleetrpc.client import ConfigError, LimitError

OWN = os.path.dirname(sys.executable)


@pytest.mark.parametrize(("flags", "path"), [([], f"/bin:{OWN}"), (["--activate-env"], f"{OWN}:/bin")])
def test_the_workers_python_is_on_the_path(lab, flags, path):
    lab.start_worker("w1", *flags, env={"PATH": "/bin"})
    assert lab.run("run", "--key", "board", "printenv", "PATH").out == f"{path}\n"


def test_a_requests_variables_reach_functions_and_commands_also_after_a_restart(shared_lab):
    with shared_lab.client.request("board", env={"COLOUR": "réd"}) as session:
        session.restart()
        assert session.get_function("evaluate")("os.environ['COLOUR']") == "réd"
        assert session.popen(["printenv", "COLOUR"], stdout=subprocess.PIPE, text=True).communicate()[0] == "réd\n"


def test_they_do_not_reach_the_next_lease(shared_lab):
    shared_lab.client.request("board", env={"COLOUR": "red"}).close()
    with shared_lab.client.request("board") as session:
        assert session.run(["printenv", "COLOUR"]).stdout == b""


@pytest.mark.parametrize(("env", "error"), [({"A=B": ""}, ConfigError), ({"A": "x" * 9000}, LimitError)])
def test_bad_variables_are_refused_before_the_wait(shared_lab, env, error):
    with pytest.raises(error):
        shared_lab.client.request("nobody", env=env)


def test_a_worker_needs_no_module_that_a_build_of_python_may_lack(lab):
    lab.start_worker(hidden=(*lab.hidden, "_sqlite3", "_bz2", "_lzma", "_curses", "readline"))
    job = lab.client.submit("board", ["cp", "in", "out"], upload=[(b"text", "in")], download="out")
    assert job.wait()["state"] == "succeeded"


@pytest.mark.parametrize(("flags", "verdict"), [([], "warning"), (["--activate-env"], "ok")])
def test_the_doctor_says_when_python3_is_not_the_workers(lab, flags, verdict):
    (system := lab.folder / "bin").mkdir()
    (system / "sh").symlink_to("/bin/sh")
    (system / "python3").symlink_to("/bin/true")
    lab.start_worker("w1", *flags, env={"PATH": str(system)})
    assert re.search(rf"^{verdict} +python .*{OWN}/python", lab.run("doctor", "--key", "board").out, re.MULTILINE)
