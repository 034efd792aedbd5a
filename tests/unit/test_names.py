"""One name means one thing, and every public name explains itself."""

import ast
import re
from collections import Counter

from lab import REPOSITORY


def test_no_two_classes_have_one_name():
    """The asyncio client mirrors the blocking one on purpose."""
    packages = "common", "tracker", "worker", "client", "cli"
    paths = [path for package in packages for path in (REPOSITORY / package).rglob("*.py") if "aio" not in path.parts]
    nodes = [node for path in paths for node in ast.parse(path.read_text()).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert "Session" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_docs_name_exist():
    text = "".join(path.read_text() for path in REPOSITORY.glob("docs/*.md"))
    named = set(re.findall(r"`((?:common|tracker|worker|client|cli|tests)/[\w/.]*)`", text))
    assert "worker/supervisor/lease_machine.py" in named
    assert [name for name in sorted(named) if not (REPOSITORY / name).exists()] == []
