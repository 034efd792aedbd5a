"""The fixture `fleet_session`, in runs of pytest of their own."""

import subprocess
import sys

import pytest

from lab import FLEETRPC, WAIT_SECONDS

pytestmark = pytest.mark.slow

NOTE_LEASES = """
import pytest

@pytest.mark.parametrize("number", range(6))
def test_it(fleet_session, number):
    print(fleet_session.lease_id, file=open("leases", "a"))
"""


@pytest.fixture
def run_pytest(shared_lab, tmp_path):
    def run(source, *flags, under=(), lab=shared_lab):
        (tmp_path / "test_device.py").write_text(source)
        plugins = "-p", "fleetrpc", "-p", "xdist", "--disable-plugin-autoload"
        process = lab.spawn(*under, sys.executable, "-m", "pytest", *plugins, *flags, cwd=tmp_path)
        process.wait(WAIT_SECONDS)
        return process

    return run


@pytest.mark.parametrize(("scope", "leases"), [("function", 6), ("session", 1)])
def test_the_scope_says_which_tests_share_a_lease(run_pytest, tmp_path, scope, leases):
    assert "6 passed" in run_pytest(NOTE_LEASES, "--fleet-key", "board", "--fleet-scope", scope).out
    assert len(set((tmp_path / "leases").read_text().split())) == leases


@pytest.mark.parametrize("scope", ["function", "session"])
def test_more_processes_than_boards(run_pytest, scope):
    assert "6 passed" in run_pytest(NOTE_LEASES, "--fleet-key", "board", "--fleet-scope", scope, "-n", 3).out


def test_it_joins_an_enclosing_lease(run_pytest, tmp_path):
    done = run_pytest(NOTE_LEASES, "-n", 2, under=[*FLEETRPC, "lease", "--key", "board"])
    assert "6 passed" in done.out
    assert len(set((tmp_path / "leases").read_text().split())) == 1


def test_after_a_crash_the_next_test_gets_a_session_that_is_set_up_again(run_pytest):
    source = """
import pytest

@pytest.fixture(scope="module")
def flashed(fleet_session):
    fleet_session.upload(b"", "image")
    return fleet_session

def test_crashes(flashed):
    flashed.get_function("abort")()

def test_next(flashed):
    assert flashed.listdir() == ["image"]
"""
    assert "1 failed, 1 passed" in run_pytest(source, "--fleet-key", "board", "--fleet-scope", "session").out


def test_a_failures_report_has_the_worker_and_what_that_test_printed_there(run_pytest):
    source = """
def test_passes(fleet_session):
    fleet_session.get_function("print")("earlier".upper())
    fleet_session.run(["sleep", "0.2"])

def test_fails(fleet_session):
    fleet_session.get_function("print")("a clue".upper())
    fleet_session.run(["sh", "-c", "echo $((6*7))th >&2; exit 1"], check=True)
"""
    report = run_pytest(source, "--fleet-key", "board", "--fleet-scope", "session", "-n", 1).out
    assert "fleetrpc worker w1" in report
    assert "A CLUE" in report
    assert "42th" in report
    assert "EARLIER" not in report


def test_a_marker_and_labels_choose_the_device_whatever_the_scope(lab, run_pytest):
    lab.start_worker("small")
    lab.start_worker("large", "--label", "ram=8g")
    lab.start_worker("phone", "--label", "ram=8g", key="phone")
    source = """
import pytest

def test_default(fleet_session):
    assert fleet_session.worker == "large"

@pytest.mark.fleet("phone")
def test_marked(request):
    assert request.getfixturevalue("fleet_session").worker == "phone"
"""
    flags = "--fleet-key", "board", "--fleet-label", "ram=8g", "--fleet-scope", "module", "--strict-markers"
    assert "2 passed" in run_pytest(source, *flags, lab=lab).out


def test_without_a_key_it_says_what_to_give(run_pytest):
    assert "give --fleet-key" in run_pytest(NOTE_LEASES, "-x").out


def test_a_run_that_does_not_use_it_imports_nothing_more(run_pytest):
    source = """
import sys

def test_it():
    assert not {"aiohttp", "click", "msgpack", "fleetrpc.client", "fleetrpc.common"} & sys.modules.keys()
"""
    assert "1 passed" in run_pytest(source).out


def test_it_works_under_pytest_6(shared_lab, tmp_path):
    subprocess.check_call([sys.executable, "-m", "pip", "install", "--target", tmp_path / "old", "pytest==6.2.5"])
    (tmp_path / "test_device.py").write_text(f"{NOTE_LEASES}\ndef test_unrelated(): assert pytest.__version__ < '7'")
    env = {"PYTHONPATH": str(tmp_path / "old"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    flags = "-p", "fleetrpc", "--fleet-key", "board", "--assert=plain", "test_device.py"
    run = shared_lab.spawn(sys.executable, "-m", "pytest", *flags, cwd=tmp_path, env=env)
    run.wait(WAIT_SECONDS)
    assert "7 passed" in run.out, run.out + run.err
