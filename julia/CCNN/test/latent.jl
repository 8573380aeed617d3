"A latent ODE with memory on three ragged records, and `count` segments of every kind."
function make_latent_problem(
    integrator::RungeKutta{T},
    count;
    has_flow = true,
    input_count = 1,
) where {T}
    rng = Xoshiro(2)
    message = CCNN.make_sample_system(
        "latent",
        "output_count" => 3,
        "input_count" => input_count,
        "channel_count" => 2,
        "order" => 2,
        "has_flow" => Int(has_flow),
        "span" => 5.0,
    )
    system = CCNN.read_system(T, message)
    t = reduce(vcat, [[0; cumsum(0.1 .+ 1.5 * rand(rng, 11))] for _ in 1:3])
    y = randn(rng, 2, 36)
    y[rand(rng, 2, 36) .< 0.4] .= NaN
    grid = Grid(t, randn(rng, 2, input_count, 36) / 2, [y; fill(NaN, 2, 36)], [1.0, 0.5, 1.0, 1.0])
    first = 12 .* rand(rng, 0:2, count) .+ rand(rng, 1:7, count)
    contexts = randn(rng, system.sizes.context_size, count) / 2
    contexts[1, :] = (1:count) .% 3 .!= 0
    scored, last = first .+ rand(rng, 0:1, count), first .+ rand(rng, 1:5, count)
    problem = Problem(system, grid, integrator, Segments(first, scored, last, contexts, true))
    return CCNN.set_dense_output!(problem, true), randn(rng, system.sizes.parameter_count) / 5
end

@testset "$name, $count segments, $options" for (name, tolerance, count, options) in (
        ("Tsit5", 0.0, 1, (;)),
        ("RK4", 0.0, 11, (;)),
        ("Tsit5", 1.0e-11, 4, (; has_flow = false)),
        ("Tsit5", 1.0e-11, 4, (; input_count = 0)),
        ("TRBDF2", 0.0, 4, (;)),
    )
    problem, p = make_latent_problem(make_integrator(name; tolerance), count; options...)
    negative_elbo(p) = CCNN.compute_loss(CCNN.load_parameters!(problem, p), collect(1:count), 0.4)
    expected = vec(central_differences(negative_elbo, p))
    value, gradient = CCNN.compute_loss_gradient(
        CCNN.load_parameters!(problem, p),
        collect(1:count),
        0.4,
    )
    @test value ≈ negative_elbo(p)
    @test gradient ≈ expected rtol = 1.0e-7
end

@testset "the ELBO gradient is independent of batching and precision" begin
    problem, p = make_latent_problem(make_integrator("Tsit5"), 19)
    CCNN.load_parameters!(problem, p)
    separate = sum(s -> CCNN.compute_loss_gradient(problem, [s], 0.4)[2], 1:19)
    @test CCNN.compute_loss_gradient(problem, collect(1:19), 0.4)[2] ≈ separate rtol = 1.0e-11
    single, _ = make_latent_problem(make_integrator("Tsit5"; T = Float32), 19)
    @test CCNN.compute_loss_gradient(CCNN.load_parameters!(single, p), collect(1:19), 0.4)[2] ≈
        separate rtol = 1.0e-4
end
