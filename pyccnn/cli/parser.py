"""The arguments and help of the `pyccnn` command."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyccnn
from pyccnn.cli import environment, models, settings
from pyccnn.data.signals import HOLDS

_SETTINGS_HELP = """\
Any setting of the Python calls can be given as --set SECTION.NAME=VALUE, or in a TOML file:

  [data]                 # the arguments of read_csv
  inputs = ["voltage"]
  repeats = "mean"
  [model]                # kind, and the arguments of that model
  kind = "CCNN"
  window = 0.5
  [training]             # the arguments of Training
  max_seconds = 60
  [solver]               # the arguments of Solver
  name = "Vern7"
  [fit]                  # engine, seed, progress, checkpoint
  seed = 1
"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pyccnn", description=pyccnn.__doc__)
    parser.add_argument("--version", action="version", version=pyccnn.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    def add_command(run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
        name = run.__name__.removeprefix("run_")
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.formatter_class = argparse.RawDescriptionHelpFormatter
        command.set_defaults(run=run)
        return command

    _add_fit_arguments(add_command(models.run_fit))
    _add_prediction_arguments(command := add_command(models.run_simulate))
    command.add_argument("--warmup", type=int, help="leading samples that start the model")
    _add_prediction_arguments(command := add_command(models.run_forecast))
    horizon = command.add_mutually_exclusive_group(required=True)
    horizon.add_argument("--future", type=Path, help="a table of later times and inputs")
    horizon.add_argument("--steps", type=int, help="samples to predict, for a model with no input")
    command.add_argument("--quantiles", type=float, nargs="+", help="such as 0.05 0.5 0.95")
    add_command(models.run_show).add_argument("model", type=Path)
    add_command(environment.run_solvers)
    command = add_command(environment.run_demo)
    command.add_argument("-o", "--output", default="pyccnn-demo.png", help="the plot's file")
    command.add_argument("--solver", default="Tsit5", help="a solver's name (default: Tsit5)")
    command.add_argument("--engine", default="auto", help="embedded, sciml or auto (default)")
    command = add_command(environment.run_setup)
    command.add_argument("--sciml", action="store_true", help="also the SciML packages")
    add_command(environment.run_doctor)
    return parser


def _add_setting(command: Any, flag: str, key: str, text: str, **options: Any) -> None:
    command.add_argument(flag, dest=key, help=text, metavar=flag[2:].upper(), **options)


def _add_shared_settings(command: argparse.ArgumentParser) -> None:
    command.epilog = _SETTINGS_HELP
    add_argument, add_setting = command.add_argument, partial(_add_setting, command)
    add_setting("--time", "data.time", "the time column (default: t, time or similar)")
    add_setting("--hold", "data.hold", ", ".join(HOLDS))
    add_setting("--time-zone", "data.time_zone", "such as Europe/Berlin")
    add_setting("--encoding", "data.encoding", "such as cp1252 (default: utf-8)")
    add_setting("--missing-values", "data.missing_values", "such as -9999", nargs="+")
    add_setting("--solver", "solver.name", "a name from `pyccnn solvers`")
    add_setting("--engine", "fit.engine", "embedded, sciml or auto")
    add_argument("--config", type=Path, metavar="FILE", help="a TOML file")
    add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="see below")


def _add_fit_arguments(command: argparse.ArgumentParser) -> None:
    _add_shared_settings(command)
    add_argument, add_setting = command.add_argument, partial(_add_setting, command)
    add_argument("data", type=Path, nargs="+", help="CSV, xlsx or Parquet files")
    add_argument("-o", "--output", type=Path, default="model.ccnn", help="default: model.ccnn")
    add_setting("--inputs", "data.inputs", "input columns (default: u, u1, ...)", nargs="+")
    add_setting("--outputs", "data.outputs", "output columns (default: y, or the rest)", nargs="+")
    add_setting("--id", "data.id", "a column of record labels")
    add_setting("--model", "model.kind", ", ".join(settings.MODELS))
    add_setting("--max-seconds", "training.max_seconds", "a time limit", type=float)
    add_setting("--seed", "fit.seed", "default: 0", type=int)
    add_setting("--checkpoint", "fit.checkpoint", "a file from which an interrupted fit resumes")
    add_argument("--start", type=Path, help="a saved model to continue training")
    add_argument(
        "-q", "--quiet", dest="fit.progress", action="store_false", default=None, help="no progress"
    )


def _add_prediction_arguments(command: argparse.ArgumentParser) -> None:
    _add_shared_settings(command)
    command.add_argument("model", type=Path)
    command.add_argument("data", type=Path, help="a table with the model's columns")
    formats = ".csv, .xlsx or .parquet (default: standard output)"
    command.add_argument("-o", "--output", type=Path, help=formats)
