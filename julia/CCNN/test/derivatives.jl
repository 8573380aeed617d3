using CCNN:
    load_parameters!,
    compute_loss,
    compute_loss_gradient,
    compute_normal_equations,
    simulate

const DT = 0.4

"The residuals, computed from a simulation, independently of the loss functions."
function compute_residuals(problem, p, subset)
    (; grid, segments) = problem
    y = simulate(load_parameters!(problem, p), subset, DT, Int[]).outputs
    nodes = [k for s in subset for k in segments.first[s]:segments.last[s]]
    scored = [k >= segments.scored[s] for s in subset for k in segments.first[s]:segments.last[s]]
    return filter(!isnan, (grid.weights .* (y - grid.targets[:, nodes]))[:, scored])
end

function central_differences(f, p)
    return stack(eachindex(p)) do i
        step = 1.0e-5 * (eachindex(p) .== i)
        (f(p + step) - f(p - step)) / 2.0e-5
    end
end

function check_derivatives(problem, p, count)
    subset = collect(1:count)
    J = central_differences(p -> compute_residuals(problem, p, subset), p)
    r = compute_residuals(problem, p, subset)
    @test compute_loss(problem, subset, DT) ≈ r' * r
    value, gradient = compute_loss_gradient(problem, subset, DT)
    @test value ≈ r' * r
    @test gradient ≈ 2J' * r rtol = 1.0e-7
    value, Jᵀr, JᵀJ = compute_normal_equations(problem, subset, DT)
    @test value ≈ r' * r
    @test Jᵀr ≈ J' * r rtol = 1.0e-7
    @test JᵀJ ≈ J' * J rtol = 1.0e-7
end

@testset "$name, $count segments, memory $memory" for (name, tolerance, count, memory) in (
        ("Tsit5", 0.0, 1, true),
        ("Tsit5", 0.0, 11, true),
        ("Tsit5", 1.0e-11, 5, true),
        ("Vern7", 1.0e-11, 2, false),
        ("Euler", 0.0, 11, false),
        ("RK4", 0.0, 11, true),
        ("TRBDF2", 0.0, 1, true),
        ("TRBDF2", 0.0, 5, true),
    )
    check_derivatives(
        make_neural_problem(make_integrator(name; tolerance), count; memory)...,
        count,
    )
end

@testset "$options on $count segments" for count in (1, 5), options in (
        (; level_count = 3),
        (; degree = 2, duration = 30.0),
        (; learn_window = true),
        (; readout_width = 3),
        (; feedthrough = true),
        (; readout_width = 2, feedthrough = true),
        (; level_count = 2, degree = 1, duration = 30.0, learn_window = true, output_memory = false),
    )
    check_derivatives(
        make_neural_problem(make_integrator("RK4"), count; widths = [3], options...)...,
        count,
    )
end

const STEP_CASES = ((0.0, 2), (1.0e-6, 2), (1.0e-6, 0))

@testset "checkpointing preserves the gradient" for (
        tolerance,
        input_count,
    ) in STEP_CASES, count in (1, 9)
    unlimited, p = make_neural_problem(
        make_integrator("Tsit5"; tolerance),
        count;
        input_count,
        readout_width = 2,
    )
    checkpointed, _ = make_neural_problem(
        make_integrator("Tsit5"; tolerance),
        count;
        input_count,
        readout_width = 2,
    )
    expected = compute_loss_gradient(load_parameters!(unlimited, p), collect(1:count), DT)[2]
    bytes, CCNN.MAX_TAPE_BYTES[] = CCNN.MAX_TAPE_BYTES[], 110_000 ÷ (count == 1 ? 8 : 1)
    @test compute_loss_gradient(load_parameters!(checkpointed, p), collect(1:count), DT)[2] ≈
        expected rtol = 1.0e-12
    CCNN.MAX_TAPE_BYTES[] = bytes
    @test length(only(values(checkpointed.workers))[1].stepper.lengths) <= 3
end

@testset "a segment's result does not depend on its batch" for (
        tolerance,
        input_count,
    ) in STEP_CASES
    problem, p = make_neural_problem(make_integrator("Tsit5"; tolerance), 11; input_count)
    load_parameters!(problem, p)
    separate = reduce(hcat, [simulate(problem, [s], DT, Int[]).outputs for s in 1:11])
    @test simulate(problem, collect(1:11), DT, Int[]).outputs ≈ separate rtol = 1.0e-10
end

@testset "Float32 agrees with Float64 on $count segments" for count in (1, 20)
    single, double = map((Float32, Float64)) do T
        problem, p = make_neural_problem(make_integrator("Tsit5"; T), count; widths = [20])
        load_parameters!(problem, p)
        compute_loss_gradient(problem, collect(1:count), DT)[2],
            compute_normal_equations(problem, collect(1:count), DT)[3]
    end
    @test single[1] ≈ double[1] rtol = 1.0e-4
    @test single[2] ≈ double[2] rtol = 1.0e-4
    @test single[1] != double[1]
end

@testset "a step allocates nothing" for count in (1, 8)
    problem, p = make_neural_problem(make_integrator("Tsit5"), count)
    load_parameters!(problem, p)
    measure_allocation(f, dt) = (
        f(problem, collect(1:count), dt);
        @allocated f(problem, collect(1:count), dt)
    )
    for f in (compute_loss, compute_loss_gradient, compute_normal_equations)
        @test measure_allocation(f, 0.05) <= measure_allocation(f, 1.0) + 100
    end
end

@testset "the output Jacobian of a readout" begin
    problem, p = make_neural_problem(make_integrator("RK4"), 1; readout_width = 3)
    system = load_parameters!(problem, p).system
    point = randn(Xoshiro(0), system.sizes.state_count + 2)
    linearize(v) = CCNN.linearize_outputs(system, v[1:(end - 2)], v[(end - 1):end], 0.0)
    @test linearize(point)[2] ≈ central_differences(first ∘ linearize, point) atol = 1.0e-9
end
