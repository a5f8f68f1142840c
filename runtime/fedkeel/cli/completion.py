"""`fedkeel completion`: prints a shell's completion script."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script with which a shell completes commands and flags.

    \b
    Examples, for the shell's start-up file:
      eval "$(fedkeel completion bash)"
      eval "$(fedkeel completion zsh)"
      fedkeel completion fish | source
    """
    completer = _SHELLS[shell](context.find_root().command, {}, "fedkeel", "_FEDKEEL_COMPLETE")
    click.echo(completer.source())
