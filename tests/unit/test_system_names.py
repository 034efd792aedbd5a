"""Which names the system's modules have depends on how Python was built. `make matrix` runs this on other builds."""

import ast
import importlib
from pathlib import Path

import fleetrpc.common

MODULES = "errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "ssl", "stat", "termios", "time"
PARTS = "common", "tracker", "worker", "client", "cli"
PACKAGE = Path(fleetrpc.common.__file__).parents[1]


def names_used_without_a_check(path):
    source = path.read_text()
    nodes = list(ast.walk(ast.parse(source)))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(module), name) if module in imported.intersection(MODULES):
                if f'hasattr({module}, "{name}")' not in source:
                    yield module, name


def test_this_python_has_every_name_that_is_used_without_a_check():
    paths = [path for part in PARTS for path in (PACKAGE / part).rglob("*.py")]
    used = {each for path in paths for each in names_used_without_a_check(path)}
    assert ("os", "sched_getaffinity") in used
    assert [(module, name) for module, name in used if not hasattr(importlib.import_module(module), name)] == []
