"""The list of commands, and how their errors end the process."""

import contextlib
import gc
import importlib
import logging
import signal
import sys
from collections.abc import Generator
from typing import Any

import click

from ..common.errors import ConfigError, FleetError
from .exit_codes import INTERRUPTED, exit_for, note_wish_for_json, print_as_json
from .options.repeats import read_ahead

# Each is imported when it is used, so that a worker does not carry the tracker or the tables.
_MODULE_BY_COMMAND = {
    "tracker": "commands.tracker",
    "worker": "commands.worker",
    "local": "commands.local",
    "status": "commands.status",
    "usage": "commands.usage",
    "call": "commands.call",
    "run": "commands.run",
    "shell": "commands.run",
    "exec": "commands.exec",
    "cp": "commands.cp",
    "sync": "commands.sync",
    "forward": "commands.forward",
    "ssh-config": "ssh.commands",
    "ssh-proxy": "ssh.commands",
    "console": "commands.board",
    "power": "commands.board",
    "action": "commands.board",
    "lease": "commands.lease",
    "acquire": "commands.held",
    "leases": "commands.held",
    "extend": "commands.held",
    "share": "commands.held",
    "release": "commands.held",
    "submit": "commands.jobs",
    "job": "commands.jobs",
    "drain": "commands.operate",
    "resume": "commands.operate",
    "revoke": "commands.operate",
    "forget": "commands.operate",
    "login": "commands.tokens",
    "token": "commands.tokens",
    "doctor": "commands.doctor",
    "launch": "launch.command",
    "completion": "commands.completion",
}


@contextlib.contextmanager
def _importing_quickly() -> Generator[None]:
    """Keep the garbage collector away from imports. They are most of a short command's time, and make no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # so that they are not searched at exit either
        gc.enable()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (module := _MODULE_BY_COMMAND.get(cmd_name)):
            return None
        with _importing_quickly():
            return getattr(importlib.import_module(f".{module}", __package__), cmd_name.replace("-", "_"))

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        logging.basicConfig(format="fleetrpc: %(message)s")
        if command and not ctx.resilient_parsing:
            given = read_ahead(command, rest)  # so that a mistake in an earlier flag is JSON too
            note_wish_for_json(ctx, None, "--json" in rest if given is None else "as_json" in given)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            for number in signal.SIGINT, signal.SIGTERM:  # `timeout` sends two, and the second would be a traceback
                signal.signal(number, signal.SIG_DFL)
            sys.exit(INTERRUPTED)
        except click.UsageError as error:
            print_as_json(ConfigError(error.format_message()))
            raise
        except FleetError as error:
            exit_for(error)
        except BrokenPipeError:
            raise
        except OSError as error:
            exit_for(error)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="fleetrpc", prog_name="fleetrpc")
def fleetrpc() -> None:
    """Share a lab of devices among the people and programs that run code on them."""


def main() -> None:
    fleetrpc(prog_name="fleetrpc")
