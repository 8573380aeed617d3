"""Model files: a zip archive of `model.json` and `.npy` arrays. Loading one runs no code.

In `model.json`, an object is `{"class": tag, "items": fields}`, a mapping is `{"items": ...}`,
the array in `3.npy` is `{"array": 3}`, and a non-finite number is `{"float": "inf"}`.

To rename a class or an attribute, edit `FORMAT_TABLE` and keep the names in the file. To add a
field, list it there, and either give it a default or set it in a migration. A change that a
released version cannot read also increments `FORMAT_VERSION`.
"""

import dataclasses
import io
import json
import math
import os
import pkgutil
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from pyccnn._files import open_atomically
from pyccnn._logging import warn_caller
from pyccnn._validation import check_path
from pyccnn.engines.catalog import CATALOGUE
from pyccnn.engines.solvers import Solver, is_julia
from pyccnn.errors import ModelFileError

FORMAT_VERSION = 2
MAX_UNPACKED_BYTES = 2**28


def _map_fields(names: str = "", /, **renamed: str) -> dict[str, str]:
    """Map field names in the file to attributes: `names` to themselves, and `field="attribute"`."""
    return {name: name for name in names.split()} | renamed


_FIT = _map_fields("model layout parameters solver engine history")
_CONTINUOUS_FIT = _FIT | _map_fields(others="other_members", errors="validation_errors")
_NEURAL_MODEL = _map_fields("window order width hidden depth rate affine readout feedthrough")

# Tag in the file -> (class in this package, field in the file -> attribute and argument).
# A file can instantiate no other class.
FORMAT_TABLE: dict[str, tuple[str, dict[str, str]]] = {
    "Accuracy": ("systems.base:Accuracy", _map_fields("step tolerance span")),
    "CCNN": (
        "models.neural.model:CCNN",
        _NEURAL_MODEL
        | _map_fields("output_memory input_memory kernel_order levels time_degree duration")
        | _map_fields("learn_window delay direct_input bare"),
    ),
    "Equations": (
        "models.equations.model:Equations",
        _map_fields("slopes states inputs parameters outputs cost final_cost"),
    ),
    "EquationsFit": (
        "models.equations.fit:EquationsFit",
        _CONTINUOUS_FIT | _map_fields("estimates standard_errors record_digests record_states"),
    ),
    "Formula": ("symbolic.formula:Formula", _map_fields("names results steps")),
    "History": (
        "training.history:History",
        _map_fields("loss seconds stage stages stopped outliers"),
    ),
    "LatentFit": ("models.latent.fit:LatentFit", _FIT | _map_fields("step")),
    "LatentODE": (
        "models.latent.model:LatentODE",
        _map_fields("latent encoder units width depth decoder_width noise span rate window order"),
    ),
    "Layout": (
        "data.layout:Layout",
        _map_fields("holds offsets scales interval source input_ranges aliases")
        | _map_fields(outputs="output_names", inputs="input_names", flat="is_flat"),
    ),
    "Network": ("symbolic.terms:Network", _map_fields("weights widths outputs window order gain")),
    "NeuralFit": ("models.neural.fit:NeuralFit", _CONTINUOUS_FIT | _map_fields("accuracy")),
    "NeuralODE": ("models.neural.model:NeuralODE", _NEURAL_MODEL),
    # A solver's free-form `options` are stored as further fields.
    "Solver": ("engines.solvers:Solver", _map_fields("name abstol reltol dt sensealg")),
    "Source": ("data.series:Source", _map_fields("time id wide time_zone", clock="time_kind")),
    "Spline": ("symbolic.terms:Spline", _map_fields("weights start stop pieces")),
    "TDNN": ("models.tdnn.model:TDNN", _map_fields("window output_window width depth")),
    "TDNNFit": ("models.tdnn.fit:TDNNFit", _FIT),
    "Unknown": ("symbolic.terms:Unknown", _map_fields("value lower upper")),
    "WaveNet": (
        "models.wavenet.model:WaveNet",
        _map_fields("filters kernel_size dilations gated residual skip head padding")
        | _map_fields("quantiles horizon rescale"),
    ),
    "WaveNetFit": ("models.wavenet.fit:WaveNetFit", _FIT),
}
_TAGS = {f"pyccnn.{path}": tag for tag, (path, _) in FORMAT_TABLE.items()}


def _migrate_1_to_2(node: Any) -> Any:
    """Replace the tokens `Infinity` and `NaN`, which are not JSON, and the ensemble's tag."""
    if isinstance(node, dict) and node.get("class") == "EnsembleFit" and "items" in node:
        return node | {"class": "NeuralFit"}
    return _encode_float(node) if isinstance(node, float) else node


# Version -> the function that converts one JSON node of that version to the next version.
MIGRATIONS: dict[int, Callable[[Any], Any]] = {1: _migrate_1_to_2}


def migrate_document(document: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `model.json`, converted to `FORMAT_VERSION`."""
    for version in range(document["version"], FORMAT_VERSION):
        document = _map_nodes(MIGRATIONS[version], document) | {"version": version + 1}
    return document


def _map_nodes(function: Callable[[Any], Any], node: Any) -> Any:
    """Apply `function` to every node of a JSON tree, children first."""
    if isinstance(node, list):
        node = [_map_nodes(function, child) for child in node]
    elif isinstance(node, dict):
        node = {key: _map_nodes(function, child) for key, child in node.items()}
    return function(node)


def save(fit: Any, path: str | os.PathLike[str]) -> None:
    """Write `fit` to `path` in the current format."""
    arrays: list[np.ndarray] = []
    has_network = getattr(fit.model, "network", None) is not None
    document = {"format": "pyccnn", "version": FORMAT_VERSION, "network": has_network}
    document["fit"] = _encode_value(fit, arrays)
    with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.json", json.dumps(document, indent=1, allow_nan=False))
        for index, array in enumerate(arrays):
            with archive.open(f"{index}.npy", "w") as member:
                np.save(member, array, allow_pickle=False)


def load(path: str | os.PathLike[str], network: Any = None) -> Any:
    """Load a model that `Fit.save` wrote, in this or an earlier release.

    Args:
        path: The model file.
        network: The Lux network of a model that was fitted with one. A file holds no code.

    Returns:
        The saved `Fit`, whose class depends on its model.

    Raises:
        ModelFileError: The file is missing, corrupt or in a newer format, or `network` is
            missing or superfluous.
    """
    fit, has_network = _read_archive(path)
    if has_network and network is None:
        raise ModelFileError(
            f"{path} holds the weights of a Lux network, but a file holds no code. Pass the "
            "network again, as load(path, network=...)."
        )
    if network is None:
        return fit
    if not has_network:
        raise ModelFileError(f"{path} was not fitted with a Lux network. Omit network=.")
    fit = _attach_network(fit, network)
    fit.structure  # noqa: B018 - validates the network against the parameter count
    return fit


def _attach_network(fit: Any, network: Any) -> Any:
    others = tuple(_attach_network(member, network) for member in fit.other_members)
    model = dataclasses.replace(fit.model, network=network)
    return dataclasses.replace(fit, model=model, other_members=others)


def _read_archive(path: str | os.PathLike[str]) -> tuple[Any, bool]:
    """Return the fit, and whether it needs a Lux network."""
    check_path(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(info.file_size for info in archive.infolist())) > MAX_UNPACKED_BYTES:
                raise ModelFileError(
                    f"{path} unpacks to {size:,} bytes; the limit is {MAX_UNPACKED_BYTES:,}."
                )
            document = json.loads(archive.read("model.json"))
            if document["version"] > FORMAT_VERSION:
                raise ModelFileError(
                    f"{path} has format version {document['version']}, and this pyccnn reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade pyccnn."
                )
            fit = _decode_value(migrate_document(document)["fit"], archive)
            if not hasattr(fit, "simulate"):
                raise TypeError("it contains no fit")
            return fit, document["network"]
    except ModelFileError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ModelFileError(f"Could not open {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # Each decompressor and parser has its own exception classes.
        raise ModelFileError(
            f"{path} is truncated, corrupt or not a pyccnn model ({error}). Copy or save it again."
        ) from error


def _encode_float(value: float) -> Any:
    return value if math.isfinite(value) else {"float": str(value)}


def _encode_value(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return the JSON node for `value`, and append its arrays to `arrays`."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, list | tuple):
        return [_encode_value(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"items": {key: _encode_value(item, arrays) for key, item in value.items()}}
    if tag := _TAGS.get(f"{type(value).__module__}:{type(value).__name__}"):
        options = {}
        if isinstance(value, Solver):
            value = _remove_julia_objects(value)
            options = value.options
        fields = {field: getattr(value, name) for field, name in FORMAT_TABLE[tag][1].items()}
        return {"class": tag} | _encode_value(fields | options, arrays)
    if isinstance(value, float):
        return _encode_float(value)
    if value is None or isinstance(value, str | int):
        return value
    raise ModelFileError(f"A model file holds only data, so it cannot hold {value!r}.")


def _remove_julia_objects(solver: Solver) -> Solver:
    """Return the closest solver that consists of data only. Warn if it differs from `solver`."""
    settings = {key: value for key, value in solver.get_arguments().items() if not is_julia(value)}
    if solver.name not in CATALOGUE:
        abstol, reltol = solver.tolerances or (None, None)
        settings |= {"name": "AutoTsit5", "abstol": abstol, "reltol": reltol}
    if solver.algorithm is not None or settings != solver.get_arguments():
        warn_caller(
            f"A file holds no Julia objects, so this fit will load with {Solver(**settings)}. "
            "Pass your own solver again as solver=."
        )
    return Solver(**settings)


def _decode_value(node: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(node, list):
        return tuple(_decode_value(child, archive) for child in node)
    if not isinstance(node, dict):
        return node
    if "float" in node:
        return float(node["float"])
    if "array" in node:
        return np.load(io.BytesIO(archive.read(f"{node['array']}.npy")), allow_pickle=False)
    items = {key: _decode_value(child, archive) for key, child in node["items"].items()}
    if "class" not in node:
        return items
    path, attributes = FORMAT_TABLE[node["class"]]
    arguments = {attributes.get(field, field): value for field, value in items.items()}
    return pkgutil.resolve_name(f"pyccnn.{path}")(**arguments)
