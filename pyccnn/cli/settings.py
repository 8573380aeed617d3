"""The arguments of `pyccnn.fit`, from a TOML file and from the command line."""

import argparse
import inspect
import tomllib
from collections.abc import Callable
from typing import Any

import pyccnn
from pyccnn._validation import check_choice
from pyccnn.errors import SettingError

MODELS = {
    name: getattr(pyccnn, name) for name in ("CCNN", "NeuralODE", "LatentODE", "TDNN", "WaveNet")
}
SECTIONS = ("data", "model", "training", "solver", "fit")

type Settings = dict[str, dict[str, Any]]


def load_settings(arguments: argparse.Namespace) -> Settings:
    """Return the settings by section. Those on the command line override those in the file.

    An option whose destination is `section.name` sets that name.
    """
    settings: Settings = {section: {} for section in SECTIONS}
    if arguments.config:
        try:
            loaded = tomllib.loads(arguments.config.read_text("utf-8-sig"))
        except ValueError as error:
            raise SettingError(f"{arguments.config} is not TOML: {error}.") from None
        for section, values in loaded.items():
            check_choice("section", section, SECTIONS)
            if not isinstance(values, dict):
                raise SettingError(f"In {arguments.config}, {section} must be a [section].")
            settings[section] |= values
    options = [pair for pair in vars(arguments).items() if "." in pair[0] and pair[1] is not None]
    for key, value in options + [_parse_assignment(text) for text in arguments.set]:
        section, _, name = key.partition(".")
        check_choice("section", section, SECTIONS)
        settings[section][name] = value
    return settings


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or "." not in key:
        raise SettingError(f"--set takes SECTION.NAME=VALUE, such as model.width=8, not {text!r}.")
    value = value.lower() if value.lower() in ("true", "false") else value
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except ValueError:
        return key.strip(), value  # an unquoted string


def _construct(constructor: Callable[..., Any], section: str, values: dict[str, Any]) -> Any:
    for name in values:
        check_choice(f"{section} setting", name, inspect.signature(constructor).parameters)
    return constructor(**values)


def build_solver(settings: Settings) -> pyccnn.Solver | None:
    arguments: dict[str, Any] = {"name": "Tsit5", **settings["solver"]}
    return pyccnn.Solver(**arguments) if settings["solver"] else None


def build_fit_arguments(settings: Settings) -> dict[str, Any]:
    model = dict(settings["model"])
    check_choice("model", kind := model.pop("kind", "CCNN"), MODELS)
    for name in settings["fit"]:
        check_choice("fit setting", name, ("engine", "seed", "progress", "checkpoint"))
    return settings["fit"] | {
        "model": _construct(MODELS[kind], "model", model) if settings["model"] else None,
        "training": _construct(pyccnn.Training, "training", settings["training"]),
        "solver": build_solver(settings),
    }
