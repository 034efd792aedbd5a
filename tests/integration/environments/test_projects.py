"""--project."""

import subprocess

import pytest
from uv import find_uv_bin

from fleetrpc.client import ConfigError, RefusedError
from wheels import BUILT_BY_ITSELF, make_backend, make_wheel, pyproject, write_files

FREEZE = "pip", "freeze", "--exclude", "my-model"


def run(lab, project, *command):
    process = lab.run("run", "--key", "board", "--project", project, *command)
    assert process.returncode == 0, process.err
    return process


def lock(lab, project, *flags):
    settings = "--no-config", "--no-index", "--find-links", lab.index
    subprocess.run([find_uv_bin(), "lock", "--quiet", *settings, *flags], cwd=project, check=True)


def test_requirements_are_installed_and_the_code_runs(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "beta", "train.py": "import beta; print(beta.version)"})
    assert run(shared_lab, tmp_path, "python", "train.py").out == "1.0\n"


def test_a_package_adds_to_the_project(shared_lab, tmp_path):
    write_files(tmp_path, {"pyproject.toml": pyproject("alpha")})
    assert run(shared_lab, tmp_path, "--package", "gamma", *FREEZE).out == "alpha==2.0\ngamma==1.0\n"


def test_a_change_of_the_code_alone_builds_nothing(shared_lab, tmp_path):
    write_files(tmp_path, {"pyproject.toml": pyproject("gamma"), "src/model/__init__.py": "print('old')"})
    run(shared_lab, tmp_path, "true")
    write_files(tmp_path, {"src/model/__init__.py": "print('new')"})
    process = run(shared_lab, tmp_path, "sh", "-c", "cd / && python -c 'import model'")
    assert (process.out, process.err) == ("new\n", "")


@pytest.mark.parametrize(
    ("line", "name"), [("-r lists/base.txt", "lists/base.txt"), ("alpha\r\n-c pins # all", "pins")]
)
def test_a_change_in_an_included_list_builds_again(shared_lab, tmp_path, line, name):
    write_files(tmp_path, {"requirements.txt": line, name: "alpha==1.0"})
    run(shared_lab, tmp_path, "true")
    write_files(tmp_path, {name: "alpha==2.0"})
    assert run(shared_lab, tmp_path, *FREEZE).out == "alpha==2.0\n"


def test_a_comment_or_a_linters_setting_builds_nothing(shared_lab, tmp_path):
    run(shared_lab, write_files(tmp_path, {"pyproject.toml": pyproject("beta")}), "true")
    write_files(tmp_path, {"pyproject.toml": pyproject("beta", more="# a note\n[tool.ruff]\nline-length = 99")})
    assert run(shared_lab, tmp_path, "true").err == ""


@pytest.mark.parametrize("spec", [".[plots]", "My_Model[plots]"])
def test_the_projects_own_name_asks_for_its_extras(shared_lab, tmp_path, spec):
    write_files(tmp_path, {"pyproject.toml": pyproject(more='[project.optional-dependencies]\nplots = ["alpha"]')})
    lock(shared_lab, tmp_path, "--upgrade-package", "alpha==1.0")
    assert run(shared_lab, tmp_path, "--package", spec, *FREEZE).out == "alpha==1.0\n"


def test_a_member_of_a_workspace_names_its_root(shared_lab, tmp_path):
    members = '[tool.uv.workspace]\nmembers = ["part"]'
    write_files(tmp_path, {"pyproject.toml": members, "part/pyproject.toml": pyproject("alpha")})
    lock(shared_lab, tmp_path)
    with pytest.raises(ConfigError, match=f"whose lock is in {tmp_path}"):
        shared_lab.client.request("board", project=tmp_path / "part")


def test_a_stray_file_does_not_hide_a_package(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "beta", "beta.py": "", "bin/a.py": "import beta; print(beta.version)"})
    assert run(shared_lab, tmp_path, "python", "bin/a.py").out == "1.0\n"


def test_a_file_that_git_tracks_is_sent_although_it_is_ignored(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "", ".gitignore": "data/", "data/kept": "", "data/left": ""})
    subprocess.run("git init -q && git add --force data/kept", shell=True, cwd=tmp_path, check=True)
    assert run(shared_lab, tmp_path, "ls", "data").out == "kept\n"


def test_a_change_of_a_wheel_in_the_project_builds_again(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "./own-1.0-py3-none-any.whl"})
    for text in "first", "second":
        make_wheel(tmp_path, "own", files={"own/__init__.py": f"print({text!r})"})
        assert run(shared_lab, tmp_path, "python", "-c", "import own").out == f"{text}\n"


def test_a_lock_gives_its_versions_and_the_dev_group(shared_lab, tmp_path):
    write_files(tmp_path, {"pyproject.toml": pyproject("alpha", more='[dependency-groups]\ndev = ["gamma"]')})
    lock(shared_lab, tmp_path, "--upgrade-package", "alpha==1.0")
    assert run(shared_lab, tmp_path, *FREEZE).out == "alpha==1.0\ngamma==1.0\n"


def test_a_lock_that_contradicts_its_project_is_refused(shared_lab, tmp_path):
    lock(shared_lab, write_files(tmp_path, {"pyproject.toml": pyproject("alpha==1.0")}))
    write_files(tmp_path, {"pyproject.toml": pyproject("alpha==2.0")})
    with pytest.raises(RefusedError, match="run `uv lock`"):
        shared_lab.client.request("board", project=tmp_path)


def test_a_lock_keeps_the_commit_of_a_branch_that_has_moved(shared_lab, tmp_path):
    def commit(text):
        make_backend(library, "library", files={"library/__init__.py": f"print({text!r})"})
        for words in ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", text]:
            subprocess.run(["git", *words], cwd=library, check=True)

    description = f'[project]\nname = "library"\nversion = "1.0"\n{BUILT_BY_ITSELF}'
    library = write_files(tmp_path / "library", {"pyproject.toml": description})
    subprocess.run(["git", "init", "-qb", "main"], cwd=library, check=True)
    commit("locked")
    project = write_files(tmp_path / "project", {"pyproject.toml": pyproject(f"library @ git+{library.as_uri()}@main")})
    lock(shared_lab, project)
    commit("later")
    assert run(shared_lab, project, "python", "-c", "import library").out == "locked\n"


def test_a_package_inside_the_project_runs_its_latest_code(shared_lab, tmp_path):
    description = f'[project]\nname = "inner"\nversion = "1.0"\ndependencies = ["gamma"]\n{BUILT_BY_ITSELF}'
    write_files(tmp_path, {"requirements.txt": "./libs/inner", "libs/inner/pyproject.toml": description})
    make_backend(tmp_path / "libs/inner", "inner", needs=["gamma"])
    for text in "first", "second":
        write_files(tmp_path, {"libs/inner/src/inner/__init__.py": f"import gamma; print({text!r})"})
        assert run(shared_lab, tmp_path, "python", "-c", "import inner").out == f"{text}\n"


def test_the_projects_commands_and_version_are_there(shared_lab, tmp_path):
    code = "from importlib.metadata import version\ndef main(): print(version('my-model'))"
    write_files(tmp_path, {"pyproject.toml": pyproject(more='[project.scripts]\nfit = "model:main"'), "model.py": code})
    assert run(shared_lab, tmp_path, "fit").out == "0.3\n"


def test_calls_import_the_projects_code(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "beta", "src/model.py": "import beta\ndef size(): return beta.version"})
    with shared_lab.client.request("board", project=tmp_path) as session:
        assert session.import_module("model")["size"]() == "1.0"


def test_a_job_gets_the_project_with_its_uploads(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "beta", "fit.py": "import beta; open('out', 'w').write(input())"})
    options = {"project": tmp_path, "upload": [(b"rows\n", "data")], "download": "out"}
    job = shared_lab.client.submit("board", ["sh", "-c", "python fit.py < data"], **options)
    assert job.wait()["state"] == "succeeded"
    job.fetch(tmp_path)
    assert (tmp_path / "out").read_text() == "rows"


def test_a_job_whose_upload_replaces_the_requirements_is_refused(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "alpha<9"})
    job = shared_lab.client.submit("board", ["true"], project=tmp_path, upload=[(b"gamma", "requirements.txt")])
    assert "requirements.txt was changed on its way" in job.wait()["result"]["detail"]


def test_a_held_lease_gets_new_code_with_each_command(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "beta", "train.py": "print('old')", "deleted.py": ""})
    lease = shared_lab.acquire(project=tmp_path)
    shared_lab.run("run", "--lease", lease, "touch", "made")
    write_files(tmp_path, {"train.py": "print('new')"})
    (tmp_path / "deleted.py").unlink()
    process = shared_lab.run("run", "--lease", lease, "--project", tmp_path, "sh", "-c", "python train.py; ls")
    shared_lab.client.release(lease)
    assert process.out.split() == ["new", "made", "requirements.txt", "train.py"]


def test_an_edit_during_a_sweep_reaches_no_item(shared_lab, tmp_path):
    write_files(tmp_path, {"requirements.txt": "beta", "rate": "old"})
    with shared_lab.client.pool("board", project=tmp_path) as pool:
        write_files(tmp_path, {"rate": "new"})
        assert pool.submit(lambda session: session.download("rate")).result() == b"old"


def test_ignored_files_git_and_environments_stay_behind(shared_lab, tmp_path):
    left = ["a.log", "data/big", "src/local.py", "secret", ".git/HEAD", "env/pyvenv.cfg", "src/__pycache__/a.pyc"]
    rules = {".gitignore": "*.log\n.python-version", ".fleetignore": "data/", "src/.gitignore": "local.py\n!kept.log"}
    write_files(tmp_path, dict.fromkeys([*left, "requirements.txt", "src/kept.log", ".python-version"], "") | rules)
    found = run(shared_lab, tmp_path, "--exclude", "secret", "find", "-type", "f", "-printf", "%P\n").out.split()
    assert set(found) == {*rules, "requirements.txt", "src/kept.log", ".python-version", ".fleetproject"}


def test_a_python_that_the_project_rules_out_is_refused(shared_lab, tmp_path):
    write_files(tmp_path, {"pyproject.toml": pyproject(more='requires-python = ">=3.99"')})
    with pytest.raises(RefusedError, match=r"the project needs Python >=3\.99, and not 3\."):
        shared_lab.client.request("board", project=tmp_path, python=">=3.10")


def test_a_folder_that_names_no_dependencies_is_refused(shared_lab, tmp_path):
    with pytest.raises(ConfigError, match=r"has none of uv\.lock, pyproject\.toml, requirements\.txt"):
        shared_lab.client.request("board", project=tmp_path)
