"""`fleetrpc completion`."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands and flags: eval "$(fleetrpc completion bash)".

    In zsh, put that after compinit. In fish: fleetrpc completion fish | source
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "fleetrpc", "_FLEETRPC_COMPLETE").source())
