const DENSE_OUTPUT_CASES = (("BS3", 3), ("DP5", 4), ("Tsit5", 4))

@testset "$name's interpolant is exact to degree $degree" for (name, degree) in DENSE_OUTPUT_CASES
    chain = FunctionSystem((x, _, _) -> [1; x[1:(end - 1)]], degree; smooth = true)
    t = [0, 0.1, 0.25, 0.7, 0.9, 1.4, 2]
    x, evaluation_count = solve(chain, zeros(degree), t, name; tolerance = 1.0e3)
    @test x ≈ [time^d / factorial(d) for d in 1:degree, time in t] atol = 1.0e-12
    @test evaluation_count == length(TABLEAUS[name].c)
end

@testset "$name's evaluation count is independent of the sample count" for (
        name,
        _,
    ) in DENSE_OUTPUT_CASES
    logistic = FunctionSystem((x, _, _) -> x .* (1 .- x), 1; smooth = true)
    t = 5 .+ [0; sort(10 * rand(Xoshiro(0), 5000)); 10]
    x, evaluation_count = solve(logistic, [0.01], t, name; dt = 0.01, tolerance = 1.0e-7)
    @test maximum(abs, vec(x) - 1 ./ (1 .+ 99 * exp.(5 .- t))) < 2.0e-5
    end_states, endpoint_evaluation_count = solve(
        logistic,
        [0.01],
        t[[1, end]],
        name;
        dt = 0.01,
        tolerance = 1.0e-7,
    )
    @test evaluation_count == endpoint_evaluation_count < 1000
    @test x[end] == end_states[end]
end

@testset "finite-time blow-up gives NaN" begin
    growth = FunctionSystem((x, _, _) -> x.^2, 1; smooth = true)
    x, _ = solve(growth, [1.0], [0, 0.5, 0.9, 2, 3], "Tsit5"; tolerance = 1.0e-8)
    @test x[2:3] ≈ [2, 10] rtol = 1.0e-6
    @test all(isnan, x[4:5])
end

@testset "derivatives on $count segments" for count in (1, 11)
    problem, p = make_neural_problem(
        make_integrator("Tsit5"; tolerance = 1.0e-11),
        count;
        input_count = 0,
    )
    check_derivatives(problem, p, count)
end

# No error comes near this tolerance, so the steps grow tenfold whatever the parameters.
@testset "$name's gradient is exact for long steps" for (name, _) in DENSE_OUTPUT_CASES, count in (
        1,
        11,
    )
    options = (; input_count = 0, readout_width = 2, window = 40.0, rate = 0.2)
    problem, p = make_neural_problem(make_integrator(name; tolerance = 1.0e9), count; options...)
    subset = collect(1:count)
    expected = vec(central_differences(p -> sum(abs2, compute_residuals(problem, p, subset)), p))
    value, gradient = compute_loss_gradient(load_parameters!(problem, p), subset, DT)
    @test gradient ≈ expected rtol = 1.0e-7
    @test only(values(problem.workers))[1].stepper.step_count <= 3
    @test all(compute_normal_equations(problem, subset, DT)[1:2] .≈ (value, gradient / 2))
end

@testset "segments of one node have a loss and no step" begin
    problem, p = make_neural_problem(
        make_integrator("Tsit5"; tolerance = 1.0e-11),
        4;
        input_count = 0,
    )
    (; first, scored, last) = problem.segments
    scored .= first
    for shortened in (1:2, 1:4)
        last[shortened] = first[shortened]
        check_derivatives(problem, p, 4)
    end
end
