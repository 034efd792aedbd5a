"""Nothing that was released is gone."""

import subprocess
import sys
from pathlib import Path


def python_surface(python):
    return set(subprocess.check_output([python, Path(__file__).with_name("surface.py")], text=True).splitlines())


def http_surface(document):
    surface = set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method} {path}"
            surface.add(route)
            surface.update(f"{route} ?{parameter['name']}" for parameter in operation["parameters"])
            surface.update(f"{route} for {role}" for each in operation["security"] for role in each["token"])
    for name, schema in document["components"]["schemas"].items():
        surface.update(f"field {name}.{field}" for field in schema["properties"])
    return surface


def test_no_name_argument_or_flag_is_gone(released):
    before = python_surface(released)
    assert {"fleetrpc.client.Tracker.request(wait_timeout=)", "fleetrpc job fetch --to"} <= before
    assert before - python_surface(sys.executable) == set()


def test_no_route_parameter_or_field_is_gone(lab, released):
    lab.start_tracker(python=released)
    before = http_surface(lab.api("openapi.json"))
    assert "get /api/v1/jobs/{id}/logs ?offset" in before
    lab.restart_tracker()
    assert before - http_surface(lab.api("openapi.json")) == set()
