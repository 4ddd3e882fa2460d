"""The `ipmfilter` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ipmfilter.experiments.backtest import backtest
from ipmfilter.experiments.demo import demo
from ipmfilter.experiments.reproduce import reproduce


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="ipmfilter", description="Filters as optimizers.")
    commands = parser.add_subparsers(dest="command", required=True)
    papers = commands.add_parser("reproduce", help="redraw the papers' figures")
    papers.add_argument("--seeds", type=int, default=64, help="runs a curve (default: 64)")
    real = commands.add_parser("demo", help="learn real data in one pass, and backtest a series")
    for command in papers, real:
        command.add_argument("--out", type=Path, default=Path("out"), help="folder for PNG files")
    options = parser.parse_args(arguments)
    if options.command == "reproduce" and options.seeds < 1:
        parser.error("--seeds must be at least 1")
    try:
        if options.command == "reproduce":
            reproduce(options.out, options.seeds)
        else:
            demo(options.out)
            backtest(options.out)
    except (ImportError, OSError) as error:
        parser.exit(1, f"ipmfilter: {error}\n")
