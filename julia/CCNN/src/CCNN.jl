"""
The numerical core of pyccnn: continuous-time systems with memory, Runge-Kutta solvers and
their derivatives. Each file below uses only the files above it.
"""
module CCNN

include("simd/lanes.jl")
include("simd/kernels.jl")

include("layers/dense.jl")
include("layers/convolution.jl")
include("layers/memory.jl")
include("layers/memory_stack.jl")

include("interface.jl")
include("batch/batch.jl")
include("batch/loss.jl")

include("integrators/deadline.jl")
include("integrators/tableaus.jl")
include("integrators/newton.jl")
include("integrators/stepper.jl")

include("sensitivity/adjoint.jl")
include("sensitivity/dense_output.jl")

include("problem.jl")

include("models/transport.jl")
include("models/neural.jl")
include("models/equations/operations.jl")
include("models/equations/program.jl")
include("models/equations/system.jl")
include("models/equations/tolerances.jl")
include("models/latent/encoder.jl")
include("models/latent/system.jl")
include("models/tdnn.jl")
include("models/wavenet/network.jl")
include("models/wavenet/worker.jl")

include("estimation/stream.jl")
include("extensions.jl")

include("server/wire.jl")
include("server/requests.jl")
include("server/handlers.jl")
include("server/user_function.jl")
include("server/serve.jl")
include("server/precompile.jl")

end
