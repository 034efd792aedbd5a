"""What a program learns of a command that `fleetrpc` ran for it."""

import json

import pytest

from lab import WAIT_SECONDS, until


def result_of(lab, folder, *arguments, **options):
    done = lab.run("run", "--key", "board", "--result", "result.json", *arguments, cwd=folder, **options)
    return done, json.loads((folder / "result.json").read_text())


def test_a_commands_own_124_is_an_exit(shared_lab, tmp_path):
    done, result = result_of(shared_lab, tmp_path, "sh", "-c", "exit 124")
    assert (done.returncode, result["outcome"], result["returncode"], result["worker"]) == (124, "exited", 124, "w1")


def test_a_time_out_has_no_code_and_lists_its_downloads(shared_lab, tmp_path):
    flags = "--timeout", "0.5", "--download", "out"
    done, result = result_of(shared_lab, tmp_path, *flags, "sh", "-c", "touch out; exec sleep 60")
    assert (done.returncode, result["outcome"], result["returncode"]) == (124, "timeout", None)
    assert result["downloads"] == ["out"]


def test_a_download_that_matches_nothing_is_listed_and_an_old_file_is_called_old(shared_lab, tmp_path):
    (tmp_path / "out").write_text("old")
    done, result = result_of(shared_lab, tmp_path, "--download", "out", "true")
    assert (result["downloads"], result["missing"]) == ([], ["out"])
    assert "no file matches 'out'; 'out' on this host is from before" in done.err


def test_no_device_in_time_replaces_an_earlier_result(shared_lab, tmp_path):
    (tmp_path / "result.json").write_text('{"outcome": "exited"}')
    _, result = result_of(shared_lab, tmp_path, "--name", "nobody", "--wait-timeout", "0.1", "true")
    assert (result["outcome"], result["worker"]) == ("expired", None)


def test_with_all_there_is_a_result_for_each_worker(lab):
    lab.start_workers(2)
    _, results = result_of(lab, lab.folder, "--all", "--download", "out", "touch", "out")
    assert [each["downloads"] for each in results] == [[f"{each['worker']}/out"] for each in results]
    assert len(results) == 2


@pytest.mark.parametrize("is_held", [False, True])
def test_the_files_arrive_also_at_the_tokens_time_limit(lab, is_held):
    lab.start_worker()
    environment = {"FLEETRPC_TOKEN": lab.token("brief", max_time=3)}
    if is_held:
        environment["FLEETRPC_LEASE"] = lab.run("acquire", "--key", "board", "--for", 3, env=environment).out
    script = "trap 'echo saved > out; exit' TERM; sleep 60 & wait"
    done, result = result_of(lab, lab.folder, "--download", "out", "sh", "-c", script, env=environment)
    assert (done.returncode, result["outcome"], result["downloads"]) == (124, "timeout", ["out"])
    assert (lab.folder / "out").read_text() == "saved\n"


def test_a_revoked_lease_is_told_from_a_failure(lab):
    lab.start_worker()
    flags = "--key", "board", "--result", "result.json", "--download", "out"
    running = lab.fleetrpc("run", *flags, "sh", "-c", "echo begun; exec sleep 60")
    until(lambda: running.out)
    lab.client.revoke(lab.worker()["lease"]["id"])
    running.wait(WAIT_SECONDS)
    result = json.loads((lab.folder / "result.json").read_text())
    assert (result["outcome"], result["missing"]) == ("revoked", ["out"])


@pytest.mark.parametrize("command", ["wait", "fetch"])
def test_a_job_without_its_output_is_named(shared_lab, tmp_path, command):
    job = shared_lab.client.submit("board", ["true"], download=["out"])
    job.wait(WAIT_SECONDS)
    assert f"job {job.id}: no file matches 'out'" in shared_lab.run("job", command, job.id, cwd=tmp_path).err


@pytest.mark.parametrize(
    ("arguments", "error", "code"),
    [
        (["job", "show", "--json", "nothing"], "NotFoundError", 200),
        (["status", "--limit", "many", "--json"], "ConfigError", 2),
        (["leases", "--json", "--no-such-flag"], "ConfigError", 2),
        (["submit", "--json", "--upload", "nothing", "true"], "ConfigError", 2),
    ],
)
def test_with_json_an_error_is_json(shared_lab, arguments, error, code):
    done = shared_lab.run(*arguments)
    answer = json.loads(done.out)
    assert (answer["error"], answer["exit_code"], done.returncode) == (error, code, code)
    assert answer["message"] in done.err


def test_a_commands_own_json_flag_changes_nothing(shared_lab):
    assert shared_lab.run("submit", "--upload", "nothing", "tool", "--json").out == ""


def test_a_variable_can_come_from_this_host(shared_lab):
    flags = "--key", "board", "--env", "SECRET", "--env", "UNSET", "printenv", "SECRET"
    done = shared_lab.run("run", *flags, env={"SECRET": "a=b"})
    assert done.out == "a=b\n"
    assert "--env UNSET passes nothing on" in done.err
    job = shared_lab.client.job(shared_lab.run("submit", *flags, env={"SECRET": "a=b"}).out.strip())
    assert list(job.logs(follow=True)) == [("stdout", "a=b\n")]


def test_a_long_line_that_is_piped_into_a_terminal_gets_a_warning(shared_lab, tmp_path):
    (tmp_path / "input").write_text("x" * 5000 + "\n")
    with (tmp_path / "input").open() as source:
        assert "may cut a line" in shared_lab.run("run", "--key", "board", "-t", "wc", stdin=source).err


def test_a_flag_that_is_refused_leaves_no_earlier_result(shared_lab, tmp_path):
    (tmp_path / "result.json").write_text('{"outcome": "exited"}')
    shared_lab.run("run", "--upload", "gone", "--result", "result.json", "true", cwd=tmp_path)
    assert (tmp_path / "result.json").read_text() == ""


def test_a_download_that_cannot_be_written_does_not_cost_the_others(shared_lab, tmp_path):
    (tmp_path / "b").mkdir()
    done, result = result_of(shared_lab, tmp_path, "--download", "?", "sh", "-c", "echo | tee a b c")
    assert (done.returncode, result["downloads"]) == (2, ["a", "c"])


def test_two_uploads_of_one_name_get_a_warning(shared_lab, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    done, _ = result_of(shared_lab, tmp_path, "--upload", "a:f", "--upload", "b:f", "cat", "f")
    assert done.out == "b"
    assert "two different uploads are called 'f'" in done.err
