"""The commands for a board that is attached to a worker."""

import contextlib
import os
from pathlib import Path
from typing import Any

import click

from ...client.internal import source_of
from ...common.errors import ConfigError
from ...common.tasks import on_daemon_thread
from ...common.wire.streams import POWER_ACTIONS, OpenConsole, RunAction, SwitchPower
from ..leasing.board import board_stream
from ..options.flags import FILE, Parsed, lease_option, request_options
from ..terminal.raw import raw_mode
from ..terminal.streams import Screen, standard_input


def _parse_escape(text: str) -> str:
    if len(text) != 2 or text[0] != "^" or not "@" <= text[1].upper() <= "_":
        raise ConfigError(f"{text!r} must be a control key, such as ^] or ^A")
    return text.upper()


@click.command()
@request_options
@lease_option
@click.option("--log", type=FILE, help="Also add what the board prints to this file.")
@click.option("--no-history", is_flag=True, help="Leave out what the board has printed so far in this lease.")
@click.option(
    "--escape", type=Parsed("^x", _parse_escape), default="^]", show_default=True, help="The key that leaves."
)
def console(log: Path | None, no_history: bool, escape: str, **request: Any) -> None:
    """Talk to the board's serial console. Every key but the escape key goes to the board, Ctrl-C too."""
    escape_byte = bytes([ord(escape[1]) & 0x1F])

    def send_keys() -> None:
        for piece in source_of(standard_input()) or ():
            keys, escaped, _ = piece.partition(escape_byte) if is_typed else (piece, b"", b"")
            if keys:
                stream.write(keys)
            if escaped:
                return stream.write(b"")
        return None

    with contextlib.ExitStack() as stack:
        sinks = [Screen(), *([stack.enter_context(log.open("ab", buffering=0))] if log else [])]
        stream, worker = stack.enter_context(board_stream(OpenConsole(not no_history), request))
        if is_typed := os.isatty(0):
            click.echo(f"fleetrpc: this is the console of {worker}; Ctrl-{escape[1]} leaves it", err=True)
        with raw_mode():
            on_daemon_thread(send_keys)
            for piece in stream.pieces():
                for sink in sinks:
                    sink.write(piece)
        if is_typed:
            click.echo(err=True)


@click.command()
@request_options
@lease_option
@click.argument("action", type=click.Choice(POWER_ACTIONS))
def power(action: str, **request: Any) -> None:
    """Switch the board on or off, or off and on again."""
    with board_stream(SwitchPower(action), request):
        pass


@click.command()
@request_options
@lease_option
@click.argument("switch", metavar="NAME")
def action(switch: str, **request: Any) -> None:
    """Use one of the board's further switches, which its worker names with --action."""
    with board_stream(RunAction(switch), request):
        pass
