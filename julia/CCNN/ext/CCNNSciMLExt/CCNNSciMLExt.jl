"""
The SciML engine: CCNN's systems, solved by DifferentialEquations and differentiated by
SciMLSensitivity through the systems' own pullbacks.
"""
module CCNNSciMLExt

import CCNN
using CCNN:
    Batch,
    GramAccumulator,
    Panel,
    UnsupportedSettingError,
    System,
    allocate_buffer,
    load_interval!,
    gather,
    lane,
    sizes,
    lane_count
using OrdinaryDiffEq: AutoFiniteDiff, ODEFunction, ODEProblem, SciMLBase, SciMLLogging, Tsit5
using OrdinaryDiffEq: remake, solve, successful_retcode
using SciMLSensitivity: BacksolveAdjoint, GaussAdjoint, InterpolatingAdjoint, QuadratureAdjoint
using SciMLSensitivity: ZygoteVJP, adjoint_sensitivities
using SparseArrays: SparseMatrixCSC, nonzeros, sparse

include("batch_ode.jl")
include("worker.jl")
include("ode_problem.jl")

if ccall(:jl_generating_output, Cint, ()) == 1
    CCNN.OBJECTS[0] = Tsit5()
    integrator = CCNN.make_sample_integrator(
        "engine" => "sciml",
        "algorithm_key" => 0,
        "sensealg" => "GaussAdjoint",
        "limit_step" => 0,
    )
    for count in (1, 20), precision in ("float64", "float32")
        system = CCNN.make_sample_system("neural")
        CCNN.run_precompile_workload(system, integrator, precision, count, CCNN.SAMPLE_OPERATIONS)
    end
    empty!(CCNN.OBJECTS)
end

end
