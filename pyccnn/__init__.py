"""Learn continuous-time systems with memory from measured signals."""

from pyccnn._serialization import load
from pyccnn.api import fit
from pyccnn.data.io.files import read_csv, read_table
from pyccnn.data.io.table import from_frame
from pyccnn.data.series import Series
from pyccnn.data.signals import Signal
from pyccnn.engines.catalog import solvers
from pyccnn.engines.julia_function import JuliaFunction
from pyccnn.engines.solvers import Solver
from pyccnn.errors import (
    DataError,
    DivergenceError,
    EngineError,
    Error,
    FitWarning,
    ModelFileError,
    SettingError,
    StepLimitError,
)
from pyccnn.models.equations.model import Equations
from pyccnn.models.equations.trajectory import Trajectory, solve
from pyccnn.models.latent.model import LatentODE
from pyccnn.models.neural.model import CCNN, NeuralODE
from pyccnn.models.tdnn.model import TDNN
from pyccnn.models.wavenet.model import WaveNet
from pyccnn.results.diagnostics import compare
from pyccnn.results.fit import Fit
from pyccnn.symbolic.terms import Network, Spline, Unknown, convolve, delay
from pyccnn.systems.base import State
from pyccnn.training.options import Training

__version__ = "0.1.0"

__all__ = [
    "CCNN",
    "TDNN",
    "DataError",
    "DivergenceError",
    "EngineError",
    "Equations",
    "Error",
    "Fit",
    "FitWarning",
    "JuliaFunction",
    "LatentODE",
    "ModelFileError",
    "Network",
    "NeuralODE",
    "Series",
    "SettingError",
    "Signal",
    "Solver",
    "Spline",
    "State",
    "StepLimitError",
    "Training",
    "Trajectory",
    "Unknown",
    "WaveNet",
    "compare",
    "convolve",
    "delay",
    "fit",
    "from_frame",
    "load",
    "read_csv",
    "read_table",
    "solve",
    "solvers",
]
