"""The `jmoe` command. A subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import sys
from collections.abc import Sequence

from jmoe.cli import doctor, run, show, tune

COMMANDS = {"run": run, "doctor": doctor, "tune": tune, "show": show}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jmoe", description="A Mixture-of-Experts layer for JAX.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(subparsers.add_parser(name, help=summary, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check failed and 2 if the input was refused."""
    args = make_parser().parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"jmoe {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
