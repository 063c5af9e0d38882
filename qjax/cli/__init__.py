"""The `qjax` command."""

import sys
from typing import Annotated

import typer

from qjax import __version__
from qjax.cli.checkpoints import quantize
from qjax.cli.inspection import inspect
from qjax.cli.models import export, run, verify
from qjax.cli.printing import as_text

app = typer.Typer(
    help="Look into, convert, run and check integer models, and quantize checkpoints.",
    no_args_is_help=True,
    add_completion=False,
)
for command in (inspect, export, run, verify, quantize):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    if version:
        print(f"qjax {__version__}")
        raise typer.Exit


def main() -> None:
    try:
        app()
    except (OSError, ValueError, TypeError, ModuleNotFoundError) as error:
        print(f"qjax: {as_text(error)}", file=sys.stderr)
        sys.exit(2)
