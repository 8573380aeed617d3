"""An ODE solver with its settings."""

from dataclasses import dataclass
from typing import Any

lazy from juliacall import Base

from pyccnn import thresholds
from pyccnn._validation import check_choice, check_count, check_positive
from pyccnn.engines.catalog import CATALOGUE, STABILITY_LIMITS
from pyccnn.engines.messages import StepControl
from pyccnn.errors import SettingError

type SolverLike = Solver | str | None

SENSEALGS = ("GaussAdjoint", "InterpolatingAdjoint", "QuadratureAdjoint", "BacksolveAdjoint")


def is_julia(value: object) -> bool:
    """Return whether `value` is a Julia object, without starting Julia."""
    return type(value).__module__.split(".")[0] == "juliacall"


def _get_algorithm_name(algorithm: Any) -> str:
    """Return the type name of a Julia solver object."""
    julia_type, names = Base.typeof(algorithm), list[str]()
    while "Any" not in names:
        names.append(str(Base.nameof(julia_type)))
        julia_type = Base.supertype(julia_type)
    if "AbstractODEAlgorithm" not in names:
        raise SettingError(f"{algorithm} is not an ODE solver. Pass one such as ode.Rodas5P().")
    return names[0]


@dataclass(frozen=True, init=False)
class Solver:
    """An ODE solver. Every `solver=` argument also accepts a bare name or a diffeqpy object.

    With neither tolerances nor `dt`, it takes fixed steps on the data's grid, subdivided until
    a finer solve no longer changes the result. A method that needs error control, such as FBDF,
    gets tolerances of 1e-6 instead.

    Args:
        name: A name from `pyccnn.solvers()`, or a solver object made with diffeqpy.
        abstol, reltol: Either makes the steps adaptive, and sets both if the other is omitted.
            They apply to a neural model's standardised state. For `Equations`, `abstol` is in the
            states' own units, and follows each state's magnitude if it is omitted.
        dt: The maximum fixed step, or the first adaptive one, in the data's time unit.
        sensealg: One of SciMLSensitivity's "GaussAdjoint" (the default), "InterpolatingAdjoint",
            "QuadratureAdjoint" and "BacksolveAdjoint".
        options: `maxiters` is the maximum number of adaptive step attempts between two samples,
            and `dtmax` the maximum adaptive step. Others go to the solver's constructor in Julia.

    Raises:
        SettingError: `name` or `sensealg` is unknown, a number is not positive, `dtmax` is given
            with `dt` or without tolerances, or a solver object is given with constructor options.
    """

    name: str
    abstol: float | None
    reltol: float | None
    dt: float | None
    sensealg: str | None
    options: dict[str, Any]
    algorithm: Any

    def __init__(
        self,
        /,
        name: Any,
        abstol: float | None = None,
        reltol: float | None = None,
        dt: float | None = None,
        sensealg: str | None = None,
        **options: Any,
    ) -> None:
        # `dataclasses.replace` passes these two fields by name.
        algorithm = options.pop("algorithm") if is_julia(options.get("algorithm")) else None
        if isinstance(options.get("options"), dict):
            options = options.pop("options") | options
        options = {k: v for k, v in options.items() if k != "algorithm" or v is not None}
        if algorithm is not None and name != _get_algorithm_name(algorithm):
            algorithm = None
        if algorithm is not None or is_julia(name):
            algorithm = name if algorithm is None else algorithm
            name = _get_algorithm_name(algorithm)
        else:
            check_choice("solver", name, CATALOGUE)
        if sensealg is not None:
            sensealg = f"{sensealg}Adjoint" if f"{sensealg}Adjoint" in SENSEALGS else sensealg
            check_choice("sensealg", sensealg, SENSEALGS)
        for key, value in (("abstol", abstol), ("reltol", reltol), ("dt", dt)):
            check_positive(key, value)
        check_count("maxiters", options.get("maxiters"), 1)
        check_positive("dtmax", options.get("dtmax"))
        vars(self).update(name=name, abstol=abstol, reltol=reltol, dt=dt, sensealg=sensealg)
        vars(self).update(options=options, algorithm=algorithm)
        if "dtmax" in options and (dt is not None or self.tolerances is None):
            raise SettingError(
                "dtmax requires abstol or reltol, and no dt. For fixed steps, pass dt."
            )
        if algorithm is not None and self.constructor_options:
            raise SettingError(
                f"Pass {list(self.constructor_options)} to the constructor of {name}."
            )

    @staticmethod
    def coerce(solver: Any) -> Solver:
        return solver if isinstance(solver, Solver) else Solver(solver)

    def __repr__(self) -> str:
        settings = list(self.get_arguments().items())[1:]
        keywords = "".join(f", {key}={value!r}" for key, value in settings if value is not None)
        return f"Solver({self.name!r}{keywords})"

    def get_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that reconstruct this solver."""
        keys = ("name", "abstol", "reltol", "dt", "sensealg")
        return {key: getattr(self, key) for key in keys} | self.options

    @property
    def constructor_options(self) -> dict[str, Any]:
        return {k: v for k, v in self.options.items() if k not in ("maxiters", "dtmax")}

    @property
    def tolerances(self) -> tuple[float, float] | None:
        """`(abstol, reltol)`, or None for fixed steps."""
        tolerance = self.abstol or self.reltol
        if not tolerance and (self.name not in CATALOGUE or CATALOGUE[self.name].adaptive):
            tolerance = thresholds.DEFAULT_SOLVER_TOLERANCE
        if not tolerance:
            return None
        return float(self.abstol or tolerance), float(self.reltol or tolerance)

    @property
    def has_automatic_step(self) -> bool:
        """Whether pyccnn chooses the fixed step, by refinement."""
        return self.tolerances is None and self.dt is None

    @property
    def order(self) -> int:
        return CATALOGUE[self.name].order if self.name in CATALOGUE else 2

    @property
    def sciml_requirement(self) -> str | None:
        """The feature of this solver that the embedded engine lacks, or None."""
        if self.algorithm is not None:
            return "a solver object"
        if self.name not in STABILITY_LIMITS:
            return f"the solver {self.name}"
        if self.sensealg is not None:
            return "sensealg"
        return next((f"the option {key}" for key in self.options if key != "maxiters"), None)

    def compute_stable_step(self, window: float, order: int) -> float:
        """Return the maximum step that bounds the transient growth of a Legendre memory."""
        default = thresholds.DEFAULT_EXPLICIT_STABILITY_LIMIT
        if self.name not in CATALOGUE or CATALOGUE[self.name].stiff:
            default = thresholds.DEFAULT_STIFF_STABILITY_LIMIT
        return STABILITY_LIMITS.get(self.name, default) * window / (order * (order + 2))

    def to_step_control(self) -> StepControl:
        abstol, reltol = self.tolerances or (0.0, 0.0)
        maxiters = self.options.get("maxiters", thresholds.DEFAULT_MAXITERS)
        return {"abstol": abstol, "reltol": reltol, "maxiters": maxiters}
