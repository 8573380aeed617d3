"A system given by a plain function `f(x, u, t)` and its Jacobian by `x`."
struct FunctionSystem <: System{Float64}
    sizes::Sizes
    f::Function
    jacobian::Function
    smooth::Bool
end

function FunctionSystem(f, state_count; input_count = 0, jacobian = identity, smooth = false)
    dimensions = Sizes(;
        state_count,
        input_count,
        output_count = state_count,
        parameter_count = 0,
        tape_height = state_count,
    )
    return FunctionSystem(dimensions, f, jacobian, smooth)
end

CCNN.is_smooth(system::FunctionSystem) = system.smooth

function CCNN.rhs!(dx, system::FunctionSystem, x, u, t, tape, slot)
    tape[:, slot] = x
    dx .= system.f(x, u, t)
end

CCNN.rhs_pullback!(x̄, system::FunctionSystem, λ, tape, slot) = x̄ .= system.jacobian(tape[
    :,
    slot,
])' *
    λ

function make_integrator(name; T = Float64, tolerance = 0.0)
    return RungeKutta{T}(Tableau{T}(TABLEAUS[name]), tolerance, tolerance, 10^6)
end

"Solve from `x` over the nodes `t`. Return the outputs and the number of evaluations."
function solve(system, x, t, name; dt = Inf, tolerance = 0.0, u = zeros(1, 0, length(t)))
    output_count = system.sizes.output_count
    grid = Grid(t, u, fill(NaN, output_count, length(t)), ones(output_count))
    segments = Segments([1], [1], [length(t)], reshape(x, :, 1), false)
    problem = Problem(system, grid, make_integrator(name; tolerance), segments)
    result = CCNN.simulate(CCNN.set_dense_output!(problem, true), [1], dt, eachindex(t))
    return result.states, problem.workers[Float64][1].stepper.evaluation_count
end

"A small CCNN on an uneven grid, with gaps, jumps and `count` segments of unequal length."
function make_neural_problem(
    integrator::RungeKutta{T},
    count;
    memory = true,
    widths = [5, 3],
    input_count = 2,
    options...,
) where {T}
    rng = Xoshiro(1)
    system = CCNN.NeuralSystem{T}(;
        output_count = 2,
        input_count,
        hidden_count = 1,
        widths,
        order = 3,
        window = 4.0,
        rate = 0.7,
        output_memory = memory,
        input_memory = memory,
        options...,
    )
    nodes = 40
    y = randn(rng, 2, nodes)
    y[rand(rng, 2, nodes) .< 0.3] .= NaN
    grid = Grid(
        cumsum(0.2 .+ rand(rng, nodes)),
        randn(rng, 2, input_count, nodes) / 2,
        y,
        [1.0, 0.5],
    )
    first = rand(rng, 1:25, count)
    contexts = randn(rng, system.sizes.context_size, count) / 2
    scored = first .+ rand(rng, 0:2, count)
    segments = Segments(first, scored, first .+ rand(rng, 4:14, count), contexts, true)
    problem = CCNN.set_dense_output!(Problem(system, grid, integrator, segments), true)
    return problem, randn(rng, system.sizes.parameter_count) / 5
end
