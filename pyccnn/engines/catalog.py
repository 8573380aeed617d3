"""The solvers that can be selected by name."""

from typing import NamedTuple


class SolverInfo(NamedTuple):
    """A solver that `solver=` takes by name.

    Attributes:
        name: The name in DifferentialEquations.
        order: The order of accuracy, or its maximum for a variable-order method.
        stiff: Whether it suits stiff systems.
        engines: The engines that implement it.
        package: The Julia package in which the SciML engine finds it.
        adaptive: Whether it needs error control, and is adaptive even without tolerances.
    """

    name: str
    order: int
    stiff: bool
    engines: tuple[str, ...]
    package: str
    adaptive: bool


# The embedded engine's solvers. With steps up to `limit * window / (order * (order + 2))`, a
# memory's transient growth stays below 2. Its matrix is non-normal; eigenvalues would allow more.
STABILITY_LIMITS = {
    "Euler": 0.5,
    "Midpoint": 4.0,
    "Heun": 4.0,
    "BS3": 5.0,
    "RK4": 6.0,
    "DP5": 7.5,
    "Tsit5": 8.0,
    "Vern7": 10.0,
    "TRBDF2": 10.0,
}

# (package, stiff, adaptive): the names of each order.
_FAMILIES: dict[tuple[str, bool, bool], dict[int, str]] = {
    ("Tsit5", False, False): {5: "Tsit5"},
    ("LowOrderRK", False, False): {
        1: "Euler",
        2: "Midpoint Heun Ralston Alshina2",
        3: "BS3 OwrenZen3 Alshina3 PSRK3p5q4 PSRK3p6q5",
        4: "RK4 OwrenZen4 Ralston4 RKM PSRK4p7q6",
        5: "DP5 BS5 OwrenZen5 Anas5 MSRK5 RKO65 SIR54 Stepanov5",
        6: "Alshina6 FRK65 MSRK6",
    },
    ("Verner", False, False): {6: "Vern6", 7: "Vern7", 8: "Vern8", 9: "Vern9"},
    ("HighOrderRK", False, False): {7: "TanYam7", 8: "DP8 TsitPap8 PFRK87"},
    ("Feagin", False, False): {10: "Feagin10", 12: "Feagin12", 14: "Feagin14"},
    ("SSPRK", False, False): {
        2: "SSPRK22 KYKSSPRK42",
        3: "SSPRK33 SSPRK43 SSPRK432 SSPRK53 SSPRK53_2N1 SSPRK53_2N2 SSPRK53_H SSPRK63 "
        "SSPRK73 SSPRK83 SSPRK932",
        4: "SSPRK54 SSPRK104",
    },
    ("LowStorageRK", False, False): {
        2: "ORK256 SHLDDRK52 ParsaniKetchesonDeconinck3S32 ParsaniKetchesonDeconinck3S82",
        3: "CKLLSRK43_2 DGLDDRK73_C RDPK3Sp35 RDPK3SpFSAL35 ParsaniKetchesonDeconinck3S53 "
        "ParsaniKetchesonDeconinck3S173",
        4: "CarpenterKennedy2N54 CFRLDDRK64 CKLLSRK54_3C CKLLSRK54_3C_3R CKLLSRK54_3M_3R "
        "CKLLSRK54_3M_4R CKLLSRK54_3N_3R CKLLSRK54_3N_4R DGLDDRK84_C DGLDDRK84_F NDBLSRK124 "
        "NDBLSRK134 NDBLSRK144 RDPK3Sp49 RDPK3SpFSAL49 RK46NL SHLDDRK64 SHLDDRK_2N TSLDDRK74 "
        "ParsaniKetchesonDeconinck3S94 ParsaniKetchesonDeconinck3S184",
        5: "CKLLSRK65_4M_4R CKLLSRK75_4M_5R CKLLSRK85_4C_3R CKLLSRK85_4FM_4R CKLLSRK85_4M_3R "
        "CKLLSRK85_4P_3R CKLLSRK95_4C CKLLSRK95_4M CKLLSRK95_4S RDPK3Sp510 RDPK3SpFSAL510 "
        "ParsaniKetchesonDeconinck3S105 ParsaniKetchesonDeconinck3S205",
    },
    ("AdamsBashforthMoulton", False, False): {3: "AB3 ABM32", 4: "AB4 ABM43", 5: "AB5 ABM54"},
    ("AdamsBashforthMoulton", False, True): {
        3: "VCAB3 VCABM3",
        4: "VCAB4 VCABM4",
        5: "VCAB5 VCABM5",
        12: "VCABM",
    },
    ("Rosenbrock", True, False): {
        2: "Rosenbrock23 ROS2 ROS2PR ROS2S",
        3: "Rosenbrock32 Rodas23W Rodas3 Rodas3P ROS3 ROS3P ROS3PR ROS3PRL ROS3PRL2 ROS34PRw "
        "ROS34PW1a ROS34PW1b ROS34PW2 Scholz4_7",
        4: "Rodas4 Rodas42 Rodas4P Rodas4P2 Rodas4PW GRK4A GRK4T ROK4a ROS34PW3 Ros4LStab "
        "RosShamp4 RosenbrockW6S4OS Veldd4 Velds4",
        5: "Rodas5 Rodas5P Rodas5Pe Rodas5Pr",
        6: "Rodas6P",
    },
    ("SDIRK", True, False): {
        1: "ImplicitEuler",
        2: "TRBDF2 Trapezoid ImplicitMidpoint SDIRK2 SDIRK22 SSPSDIRK2",
        3: "KenCarp3 Kvaerno3",
        4: "KenCarp4 KenCarp47 Kvaerno4 Cash4 Hairer4 Hairer42 ESDIRK436L2SA2 ESDIRK437L2SA "
        "SFSDIRK4 SFSDIRK5 SFSDIRK6 SFSDIRK7 SFSDIRK8",
        5: "KenCarp5 KenCarp58 Kvaerno5 ESDIRK547L2SA2 ESDIRK54I8L2SA",
        6: "ESDIRK659L2SA",
    },
    ("FIRK", True, False): {3: "RadauIIA3", 4: "GaussLegendre", 5: "RadauIIA5", 9: "RadauIIA9"},
    ("FIRK", True, True): {13: "AdaptiveRadau"},
    ("BDF", True, False): {2: "MEBDF2"},
    ("BDF", True, True): {1: "QNDF1 QBDF1", 2: "ABDF2 QNDF2 QBDF2", 5: "FBDF QNDF QBDF"},
    ("StabilizedRK", True, True): {
        1: "RKG1 RKL1",
        2: "ROCK2 RKC RKG2 RKL2 SERK2 TSRKC2",
        3: "TSRKC3",
        4: "ROCK4 ESERK4",
        5: "ESERK5",
    },
    ("Extrapolation", False, True): {
        10: "AitkenNeville ExtrapolationMidpointDeuflhard ExtrapolationMidpointHairerWanner"
    },
    ("Extrapolation", True, True): {
        10: "ImplicitDeuflhardExtrapolation ImplicitHairerWannerExtrapolation",
        12: "ImplicitEulerExtrapolation ImplicitEulerBarycentricExtrapolation",
    },
    # These switch to Rodas5P when they detect stiffness.
    ("Tsit5", True, True): {5: "AutoTsit5"},
    ("LowOrderRK", True, True): {5: "AutoDP5"},
    ("Verner", True, True): {6: "AutoVern6", 7: "AutoVern7", 8: "AutoVern8", 9: "AutoVern9"},
}

CATALOGUE = {
    name: SolverInfo(
        name,
        order,
        stiff,
        ("embedded", "sciml") if name in STABILITY_LIMITS else ("sciml",),
        f"OrdinaryDiffEq{package}",
        adaptive,
    )
    for (package, stiff, adaptive), orders in _FAMILIES.items()
    for order, names in orders.items()
    for name in names.split()
}


def solvers() -> list[SolverInfo]:
    """List the solvers that `solver=` takes by name. This does not start Julia.

    Returns:
        A `SolverInfo` for each, with `name`, `order`, `stiff`, `engines`, `package` and `adaptive`.
        Those of the embedded engine come first.
    """
    return sorted(CATALOGUE.values(), key=lambda info: info.engines)
