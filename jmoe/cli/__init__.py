"""The `jmoe` command. A subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import logging
import shutil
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


def _shorten(record: logging.LogRecord) -> bool:
    """JAX logs a traceback when its CUDA plugin cannot start, as on any host without a driver."""
    if not record.exc_info:
        return True
    record.msg, record.args = f"{record.getMessage()}: {record.exc_info[1]}", ()
    record.exc_info = None
    return "cuda" not in record.msg or shutil.which("nvidia-smi") is not None


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check failed and 2 if the input was refused."""
    args = make_parser().parse_args(argv)
    logging.getLogger("jax._src.xla_bridge").addFilter(_shorten)
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, TypeError, OSError, ImportError) as error:
        print(f"jmoe {args.command}: error:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
