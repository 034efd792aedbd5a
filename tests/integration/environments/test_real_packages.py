"""With the package index, and with Pythons other than the worker's."""

import os
import subprocess
import sys

import numpy as np
import pytest

from guides import a_fleet, follow
from wheels import conda_python, make_index, only_from, write_files

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_packages_come_from_the_index(lab):
    def transposed(array):
        import einops

        return einops.__version__, einops.rearrange(array, "a b -> b a")

    lab.start_worker(env={"SSL_CERT_FILE": ""})
    version, array = lab.request(packages=["einops==0.8.0", "numpy"]).remote(transposed)(np.ones((2, 3)))
    assert (version, array.shape) == ("0.8.0", (3, 2))


def test_calls_work_beside_a_msgpack_that_is_too_old_for_them(lab):
    lab.start_worker(env={"SSL_CERT_FILE": ""})
    assert lab.request(packages=["msgpack==1.0.8"]).remote(lambda: __import__("msgpack").version)() == (1, 0, 8)


def test_a_setup_py_gives_its_folder_its_commands_and_what_it_reads(lab, tmp_path):
    setup = "import setuptools; exec(open('needs.py').read()); setuptools.setup(name='tool', install_requires=NEEDS, "
    setup += "package_dir={'': 'lib'}, py_modules=['tool'], entry_points={'console_scripts': ['tool = tool:main']})"
    code = "def main(): print(__import__('six').__version__)"
    project = write_files(tmp_path / "project", {"requirements.txt": "-e .", "setup.py": setup, "lib/tool.py": code})
    lab.start_worker(env={"SSL_CERT_FILE": ""})
    for version in "1.15.0", "1.16.0":
        write_files(project, {"needs.py": f"NEEDS = ['six=={version}']"})
        assert lab.run("run", "--key", "board", "--project", project, "tool").out == f"{version}\n"


@pytest.mark.parametrize("version", ["3.10", "3.15"])
def test_a_session_runs_on_a_python_of_condas(lab, version):
    lab.start_worker(env=only_from(make_index(lab.folder / "index")) | {"CONDA_PREFIX": str(conda_python(version))})
    session = lab.request(packages=["alpha"], python=version)
    module = session.load_module(source="import sys, alpha\ndef facts(): return sys.version, alpha.version")
    assert module["facts"]()[0].startswith(version)
    assert session.versions["python"].startswith(version)
    assert session.run(["pip", "freeze"]).stdout == b"alpha==2.0\n"


def test_a_python_of_pyenvs_is_found(lab):
    (lab.folder / "versions").mkdir()
    (lab.folder / "versions" / "3.14.0").symlink_to(conda_python("3.14"))
    lab.start_worker(env={"PYENV_ROOT": str(lab.folder), "HOME": str(lab.folder)})
    assert lab.request(python="3.14").run(["python", "--version"]).stdout.startswith(b"Python 3.14")


def test_the_guide(lab):
    """Its machine has no network, so the packages are fetched first."""
    flags = "--quiet", "--only-binary=:all:", "--python-version=3.12", "--dest", lab.folder / "index"
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, "numpy", "einops", "pytest"], check=True)
    pip = f"PIP_CONFIG_FILE={os.devnull} PIP_NO_INDEX=1 PIP_FIND_LINKS={lab.folder}/index"
    before = [f"export {pip} CONDA_PREFIX={conda_python('3.12')}", "mkdir model && cd model", *a_fleet("h100")]
    seen = follow(lab, "docs/how-to/run-a-project.md", before=before)
    assert "Python 3.12: the weights are [2. 3.]" in seen
    assert "1 passed" in seen
    assert seen.count("builds the environment") == 1
    assert "It ran on Python 3.12" in seen
