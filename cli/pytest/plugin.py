"""The fixtures `fleet_session` and `fleet_console`.

Every run of pytest loads this file, whatever its version and its project. So it uses only what pytest 6 has, and
imports no more until a fixture is used.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .fixture_session import FixtureSession

_FIXTURE = "fleet_session"
_SCOPES = "function", "class", "module", "session"
_STATE = "fleetrpc-state"


@dataclass(eq=False)
class _RunState:
    """What the hooks and the fixture share in one run. It is registered as a plugin, so that they can find it."""

    starting: Any = None  # the test that is being set up
    open: FixtureSession | None = None
    definition: Any = None  # pytest's, of the fixture
    request: Any = None  # for which it was set up


def _state(config: pytest.Config) -> _RunState:
    state: Any = config.pluginmanager.get_plugin(_STATE)
    return state


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("fleetrpc", "devices from fleetrpc").addoption
    add("--fleet-key", metavar="KEY", help="The kind of device for the fixture fleet_session.")
    add("--fleet-label", metavar="NAME=VALUE", action="append", default=[], help="A label that it must have.")
    add("--fleet-scope", choices=_SCOPES, default="function", help="Which tests share one lease (default: function).")
    add("--fleet-wait-timeout", metavar="SECONDS", type=float, help="Fail a test that waits longer for a device.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_RunState(), _STATE)
    config.addinivalue_line("markers", "fleet(key, **options): the device for fleet_session, as for Tracker.request")
    if odd := [each for each in _option(config, "label") if "=" not in each]:
        raise pytest.UsageError(f"--fleet-label {odd[0]} must be NAME=VALUE")


def _option(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"--fleet-{name}")


@pytest.fixture(scope=lambda fixture_name, config: _option(config, "scope"))
def fleet_session(request: pytest.FixtureRequest) -> Generator[Any]:
    """A session on a device of --fleet-key or of the marker `fleet`, or in the enclosing lease if that fits.

    If the marker has a list of keys or a `count`, it is a list of sessions.
    """
    from .fixture_session import FixtureSession

    state = _state(request.config)
    with FixtureSession(_wanted_by(state.starting)) as state.open:
        yield state.open.value
    state.open = None


@pytest.fixture
def fleet_console(fleet_session: Any) -> Generator[Any]:
    """The console of `fleet_session` as an object of pexpect's, with `login` and `run`. For several, it is a list."""
    try:
        from .console import FleetConsole
    except ImportError:
        pytest.fail("fleet_console needs pexpect: install fleetrpc[console]", pytrace=False)

    with contextlib.ExitStack() as stack:
        sessions: list[Any] = fleet_session if isinstance(fleet_session, list) else [fleet_session]  # pyright: ignore[reportUnknownVariableType]
        consoles = [stack.enter_context(contextlib.closing(FleetConsole(each))) for each in sessions]
        yield consoles if sessions is fleet_session else consoles[0]


def pytest_fixture_setup(fixturedef: Any, request: pytest.FixtureRequest) -> None:
    if fixturedef.argname == _FIXTURE:
        state = _state(request.config)
        state.definition, state.request = fixturedef, request


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """A session that is kept from earlier tests may have crashed, or be on the wrong kind of device for this one."""
    state = _state(item.config)
    state.starting = item
    if kept := state.open:  # also if this test names no such fixture, since it may yet ask for it
        if kept.has_ended or kept.wanted != _wanted_by(item):
            state.definition.finish(state.request)  # with the fixtures that depend on it, which are then set up again
        else:
            kept.forget_output()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and (used := _state(item.config).open):
        for title, text in used.report():
            if hasattr(report.longrepr, "addsection"):  # which, unlike captured output, is always shown
                report.longrepr.addsection(title, text)
            else:
                report.sections.append((title, text))


def _wanted_by(item: pytest.Item) -> dict[str, Any]:
    marker = item.get_closest_marker("fleet")
    marked: dict[str, Any] = {**dict(zip(["key"], marker.args, strict=False)), **marker.kwargs} if marker else {}
    labels = dict(each.split("=", 1) for each in _option(item.config, "label")) | marked.get("labels", {})
    key = None if "name" in marked else _option(item.config, "key")
    return {"key": key, "wait_timeout": _option(item.config, "wait-timeout"), **marked, "labels": labels}
