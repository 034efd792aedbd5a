"""The notebook guide, cell by cell, in a real kernel."""

import re

import pytest
from jupyter_client.manager import start_new_kernel

from guides import BLOCK
from lab import REPOSITORY, WITHOUT_TVM, Lab, until

GUIDE = (REPOSITORY / "docs/how-to/pytorch-from-a-notebook.md").read_text()
CELLS = [each["text"] for each in BLOCK.finditer(GUIDE) if each["language"] == "python"]


def cell_with(text):
    return next(each for each in CELLS if text in each)


class Notebook:
    def __init__(self, lab):
        self.lab = lab
        self.manager, self.client = start_new_kernel(env=lab.environment(), cwd=str(lab.folder))

    def run(self, code, interrupt_at=None):
        """Gives what the cell shows, by MIME type, with printed text as `text/plain` and any exception as `error`."""
        shown = {"text/plain": ""}

        def note(message):
            content = message["content"]
            shown["text/plain"] += content.get("text", "")
            shown.update(content.get("data", {}), **({"error": content["evalue"]} if "ename" in content else {}))
            if interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()

        self.client.execute_interactive(code, output_hook=note, timeout=100)
        return shown

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture
def no_leaks():
    """The kernel and its client's threads come and go during the tests, and end with the module."""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """It has run the guide up to the first training."""
    lab = Lab(tmp_path_factory.mktemp("lab"), WITHOUT_TVM)
    lab.start_tracker(heartbeat=5)
    lab.start_worker(key="h100")
    notebook = Notebook(lab)
    lab.closing.callback(notebook.close)
    for cell in CELLS[: CELLS.index(cell_with("trainer.fit")) + 1]:
        assert "error" not in notebook.run(cell)
    yield notebook
    lab.close()


def test_the_model_has_learnt(notebook):
    assert "1 + 2 + 3 is about 6.0" in notebook.run(cell_with("is about"))["text/plain"]


def test_a_tensor_shows_its_values(notebook):
    assert "tensor([[" in notebook.run("trainer.model.weight")["text/plain"]


def test_a_frame_shows_as_a_table_of_escaped_text(notebook):
    shown = notebook.run("import pandas; session.remote(lambda: pandas.DataFrame({'<script>': [1.5]}))()")
    assert "<th>&lt;script&gt;</th>" in shown["text/html"]
    assert "<td>1.5</td>" in shown["text/html"]


def test_a_figure_shows_as_a_picture(notebook):
    code = "from matplotlib.figure import Figure; session.remote(lambda: Figure().subplots().plot([1])[0].figure)()"
    assert notebook.run(code)["image/png"].startswith("iVBORw0KGgo")


def test_a_redefinition_takes_effect_and_resets_nothing(notebook):
    notebook.run("calls = 0\ndef step(): return 1\ndef count():\n global calls\n calls += step()\n return calls")
    assert notebook.run("session.remote(count)()")["text/plain"] == "1"
    notebook.run("def step(): return 10")
    assert notebook.run("session.remote(count)()")["text/plain"] == "11"


def test_an_interrupt_keeps_the_model(notebook):
    code = "import time; session.remote(lambda: print('sleeping') or time.sleep(600))()"
    assert "error" in notebook.run(code, interrupt_at="sleeping")
    assert "is about 6.0" in notebook.run(cell_with("is about"))["text/plain"]


def test_the_folder_outlasts_an_interrupt_in_native_code_and_a_restart_of_the_kernel(notebook):
    assert "error" not in notebook.run(cell_with("torch.save"))
    lease = re.search(r"\w+", notebook.run("lease")["text/plain"])[0]
    assert "error" in notebook.run("session.remote(lambda: print('busy') or 9**9**9)()", interrupt_at="busy")
    assert "'weights.pt'" in notebook.run("session.listdir()")["text/plain"]

    notebook.manager.restart_kernel(now=True)
    notebook.client.wait_for_ready(60)
    for cell in CELLS[0], cell_with("class Trainer"), cell_with("torch.load"):
        assert "error" not in notebook.run(cell)
    assert notebook.run("lease")["text/plain"] == repr(lease)
    assert "is about 6.0" in notebook.run(cell_with("is about"))["text/plain"]
    notebook.run(CELLS[-1])
    until(lambda: notebook.lab.worker()["state"] == "free")
