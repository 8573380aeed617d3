using CCNN
using CCNN: Grid, Problem, RungeKutta, Segments, Sizes, System, TABLEAUS, Tableau
using Random
using Test

include("fixtures.jl")

@testset "CCNN" begin
    @testset "kernels" include("kernels.jl")
    @testset "convolution" include("convolution.jl")
    @testset "memory" include("memory.jl")
    @testset "solvers" include("solvers.jl")
    @testset "derivatives" include("derivatives.jl")
    @testset "dense output" include("dense_output.jl")
    @testset "equations" include("equations.jl")
    @testset "latent" include("latent.jl")
    @testset "protocol" include("protocol.jl")
end
