"""`fleet_console`, on a board whose console has a login and a real shell."""

import sys

import pytest

from lab import REPOSITORY


def start_board(lab, name="w1"):
    lab.spawn(sys.executable, REPOSITORY / "tests/login_board.py", port := lab.folder / f"tty-{name}")
    lab.start_worker(name, "--console", port, "--power-on", "true", "--power-off", "true")


def run_tests(lab, source, *flags):
    (lab.folder / "test_board.py").write_text(f"import pexpect, pytest\n{source}")
    process = lab.spawn(sys.executable, "-m", "pytest", "--fleet-key", "board", "test_board.py", *flags)
    process.wait()
    return process.out


@pytest.fixture
def lab(lab):
    start_board(lab)
    return lab


def test_it_logs_in_and_gives_a_commands_output_and_status(lab):
    source = """
def test(fleet_console):
    fleet_console.login("root", "secret")
    done = fleet_console.run("echo 'a  b' é; printf c; (exit 3)")
    assert (done.stdout, done.returncode) == ("a  b é\\nc", 3)
    fleet_console.sendline("echo $((6 * 7))")
    fleet_console.expect("42")
    fleet_console.login("root", "secret")
"""
    assert "1 passed" in run_tests(lab, source)


def test_a_wrong_password_is_named(lab):
    assert "has refused root with that password" in run_tests(
        lab, "def test(fleet_console): fleet_console.login('root', 'x')"
    )


def test_an_old_prompt_does_not_pass_for_one_after_a_cycle(lab):
    source = """
def test(fleet_session, fleet_console):
    fleet_console.send("\\r\\r")
    fleet_console.expect("login:")
    fleet_session.power("cycle")
    assert fleet_console.expect(["login:", pexpect.TIMEOUT], timeout=0.5) == 1
"""
    assert "1 passed" in run_tests(lab, source)


def test_a_failure_and_the_junit_file_have_the_end_of_the_console(lab):
    source = """
def test(fleet_console):
    fleet_console.login("root", "secret")
    assert fleet_console.run("echo Kernel pa''nic").stdout == ""
"""
    report = run_tests(lab, source, "--junit-xml", "junit.xml", "--tb", "short")
    for text in report, (lab.folder / "junit.xml").read_text():
        assert "Kernel panic" in text.partition("the end of the console of w1")[2]


@pytest.mark.parametrize("marker", ["['board', 'board']", "count=2"])
def test_one_test_gets_several_boards(lab, marker):
    start_board(lab, "w2")
    source = f"""
@pytest.mark.fleet({marker})
def test(fleet_session, fleet_console):
    assert sorted(each.worker for each in fleet_session) == ["w1", "w2"]
    for console in fleet_console:
        console.sendline()
        console.expect("login:")
"""
    assert "1 passed" in run_tests(lab, source)
