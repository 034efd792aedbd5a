"""--package, on every route."""

import json
import sys

import pytest

from fleetrpc.client import ConfigError, RefusedError, aio
from lab import TOKEN, until

SHOW_ALPHA = ["python", "-c", "import alpha; print(alpha.version)"]


def alpha_version():
    import alpha

    return alpha.version


@pytest.fixture
def session(shared_lab):
    with shared_lab.client.request("board", packages=["alpha==1.0", "gamma"]) as session:
        yield session


def shell(session, script):
    return session.run(["sh", "-c", script], text=True, check=True).stdout


def test_a_command_runs_with_the_packages(shared_lab):
    process = shared_lab.run("run", "--key", "board", "--package", "beta", *SHOW_ALPHA)
    assert process.out == "1.0\n"


def test_progress_is_shown_once_and_on_standard_error(shared_lab):
    first, second = (shared_lab.run("run", "--key", "board", "--package", "alpha==2.0", "true") for _ in range(2))
    assert "w1 builds the environment" in first.err
    assert "+ alpha==2.0" in first.err
    assert first.out + second.out + second.err == ""


def test_python_pip_and_the_packages_commands_all_mean_the_environment(session):
    prefix = shell(session, "echo $VIRTUAL_ENV").strip()
    for python in "python", "python3":
        assert shell(session, f"{python} -c 'import sys; print(sys.prefix)'") == f"{prefix}\n"
    assert shell(session, "alpha") == f"1.0 {prefix}\n"
    assert shell(session, "pip freeze") == shell(session, "python -m pip freeze") == "alpha==1.0\ngamma==1.0\n"


def test_a_packages_data_files_are_under_the_prefix(session):
    assert shell(session, "cat $VIRTUAL_ENV/share/gamma/table.txt") == "rows"


def test_the_workers_own_packages_and_commands_are_out_of_reach(session):
    assert "No module named 'aiohttp'" in session.run(["python", "-c", "import aiohttp"], text=True).stderr
    assert f"{sys.prefix}/bin" not in shell(session, "echo $PATH").strip().split(":")


def test_calls_run_there_too_also_after_a_restart(session):
    assert session.remote(alpha_version)() == "1.0"
    session.restart()
    assert session.remote(alpha_version)() == "1.0"


def test_the_next_lease_has_the_workers_own_python_again(shared_lab, session):
    session.close()
    with shared_lab.client.request("board") as plain:
        assert plain.remote(lambda: sys.prefix)() == sys.prefix
        assert "sleep" in plain.list_global_func_names()
        assert "-python/venv" not in shell(plain, "env")


def test_a_pools_items_run_there(shared_lab):
    with shared_lab.client.pool("board", packages="beta") as pool:
        assert list(pool.map(lambda session, _: session.remote(alpha_version)(), range(2))) == ["1.0", "1.0"]


async def test_the_asyncio_client_takes_packages(shared_lab):
    async with (
        aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker,
        tracker.request("board", packages=["beta"]) as session,
    ):
        assert (await session.run(SHOW_ALPHA)).stdout == b"1.0\n"


def test_a_held_lease_has_it_for_everyone_who_attaches(shared_lab):
    lease = shared_lab.run("acquire", "--key", "board", "--for", "10m", "--package", "beta").out.strip()
    try:
        assert shared_lab.run("run", "--lease", lease, *SHOW_ALPHA).out == "1.0\n"
        with shared_lab.client.attach(lease) as session:
            assert session.remote(alpha_version)() == "1.0"
    finally:
        shared_lab.client.release(lease)


def test_a_held_lease_refuses_another_environment(shared_lab):
    lease = shared_lab.acquire(packages=["beta"])
    process = shared_lab.run("run", "--lease", lease, "--package", "gamma", "true")
    shared_lab.client.release(lease)
    assert process.returncode == 2
    assert "this lease has one for another Python, other packages" in process.err


def test_a_job_runs_there_and_its_versions_are_recorded(shared_lab):
    job = shared_lab.run("submit", "--key", "board", "--package", "beta", *SHOW_ALPHA).out.strip()
    recorded = json.loads(shared_lab.run("job", "wait", "--json", job).out)["result"]["environment"]
    assert recorded == {"python": sys.version.split()[0], "packages": ["alpha==1.0", "beta==1.0"]}
    assert shared_lab.run("job", "logs", job).out == "1.0\n"
    assert "with alpha==1.0, beta==1.0" in shared_lab.run("job", "show", job).out


def test_the_versions_are_recorded_with_the_lease(shared_lab, session):
    session.close()
    assert shared_lab.await_end(session.lease_id)["environment"]["packages"] == ["alpha==1.0", "gamma==1.0"]


def test_what_a_lease_installs_or_removes_reaches_no_later_one(shared_lab, session):
    shell(session, "pip install --quiet alpha==2.0 && pip uninstall --yes gamma")
    assert session.run(SHOW_ALPHA).stdout == b"2.0\n"
    session.close()
    progress = []
    wanted = {"packages": ["gamma", "alpha==1.0"], "output": lambda _, text: progress.append(text)}
    with shared_lab.client.request("board", **wanted) as later:
        assert shell(later, "pip freeze") == "alpha==1.0\ngamma==1.0\n"
    assert progress == []


def test_an_edit_of_a_packages_file_reaches_no_later_lease(shared_lab, session):
    file = "$(python -c 'import alpha; print(alpha.__file__)')"
    shell(session, f"chmod u+w {file} && echo 'version = \"edited\"' >> {file}")
    session.close()
    with shared_lab.client.request("board", packages=["alpha==1.0", "gamma"]) as later:
        assert later.run(SHOW_ALPHA).stdout == b"1.0\n"


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"packages": ["delta"]}, r"delta was not found(.|\n)*worker uses its own index settings"),
        ({"packages": ["beta", "alpha==2.0"]}, r"depends? on alpha<2(.|\n)*Change the versions"),
        ({"python": "3.99"}, r"No interpreter found for Python 3.99(.|\n)*The worker has Python 3\.1"),
    ],
)
def test_a_failure_is_explained_and_leaves_the_worker_in_service(shared_lab, wanted, words):
    with pytest.raises(RefusedError, match=words):
        shared_lab.client.request("board", **wanted)
    shared_lab.await_state("w1", "free")
    assert {each["state"] for each in shared_lab.api("worker-states")["items"]} == {"in service"}


def test_a_job_whose_environment_fails_is_tried_once(shared_lab):
    record = shared_lab.client.submit("board", ["true"], packages=["delta"]).wait()
    assert (record["state"], len(record["attempts"])) == ("failed", 1)
    assert "delta was not found" in record["result"]["detail"]


def test_an_acquisition_whose_environment_fails_holds_nothing(shared_lab):
    with pytest.raises(RefusedError, match="delta"):
        shared_lab.acquire(packages=["delta"])
    until(lambda: not shared_lab.client.leases(state="current"))


@pytest.mark.parametrize("wanted", [{"packages": ["--index-url=x"]}, {"packages": [""]}, {"python": 3.10}])
def test_what_is_no_package_or_version_is_refused_at_once(shared_lab, wanted):
    with pytest.raises(ConfigError):
        shared_lab.client.request("board", **wanted)
