"""The tests in this folder mirror the source, and start no process."""

import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    def refuse(_self, args, *_, **__):
        pytest.fail(f"a test that starts {args} belongs in tests/integration")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
