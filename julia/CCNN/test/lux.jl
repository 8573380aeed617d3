# These need the SciML packages: julia --project=. julia/CCNN/test/lux.jl, from a checkout.
using CCNN, ComponentArrays, DiffEqFlux, Lux, OrdinaryDiffEq, Random, Test, Zygote

const LUX_TESTS = @testset "the CCNN as a Lux layer" begin
    layer = CCNN.lux_layer(;
        outputs = 1,
        inputs = 1,
        order = 3,
        window = 1.0,
        widths = [4],
        input = t -> [sin(t)],
    )
    node = DiffEqFlux.NeuralODE(
        layer,
        (0.0, 2.0),
        Tsit5();
        saveat = 0.5,
        abstol = 1.0e-10,
        reltol = 1.0e-10,
    )
    ps, st = Lux.setup(Xoshiro(0), node)
    ps, x = ComponentArray(ps), CCNN.lux_state(layer, [0.5])
    outputs(ps) = Array(first(node(x, ps, st)))[1, :]
    loss(ps) = sum(abs2, outputs(ps))
    @test x == [0.5, 0.5, 0, 0, 0, 0, 0, 0]

    # The linear part reads [1; y; memory of y; memory of u; u]. This makes y' = u.
    integrator = zero(ps)
    integrator[9] = 1
    @test outputs(integrator) ≈ 1.5 .- cos.(0:0.5:2) rtol = 1.0e-8

    steps = [1.0e-5 * (eachindex(ps) .== i) for i in eachindex(ps)]
    expected = [(loss(ps .+ step) - loss(ps .- step)) / 2.0e-5 for step in steps]
    @test getdata(only(Zygote.gradient(loss, ps))) ≈ expected rtol = 1.0e-6
end
