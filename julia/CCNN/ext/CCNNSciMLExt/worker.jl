"""
A DifferentialEquations solver and a SciMLSensitivity adjoint. If `abstol` is zero the steps are
fixed. Otherwise the request's `dt` is the first step, and also the maximum if `limit_step`.
"""
struct SciMLIntegrator{T} <: CCNN.AbstractIntegrator
    algorithm::Any
    sensealg::Any
    abstol::T
    reltol::T
    maxiters::Int
    limit_step::Bool
    uses_lux::Bool
end

# With pullbacks given, `autojacvec` is never called. This choice builds nothing for it.
const SENSEALGS = Dict(
    "GaussAdjoint" => _ -> GaussAdjoint(; autojacvec = ZygoteVJP()),
    "InterpolatingAdjoint" => _ -> InterpolatingAdjoint(; autojacvec = ZygoteVJP()),
    "BacksolveAdjoint" => _ -> BacksolveAdjoint(; autojacvec = ZygoteVJP()),
    "QuadratureAdjoint" =>
        tol -> QuadratureAdjoint(; autojacvec = ZygoteVJP(), abstol = tol, reltol = tol),
)

function CCNN.create_sciml_integrator(system::System{T}, message) where {T}
    abstol, reltol = message["abstol"]::Float64, message["reltol"]::Float64
    algorithm = configure_for_adjoint(CCNN.OBJECTS[message["algorithm_key"]::Int])
    abstol == 0 ||
        SciMLBase.isadaptive(algorithm) ||
        throw(UnsupportedSettingError(
            "no_error_estimate",
            "$(nameof(typeof(algorithm))) has no error estimate in DifferentialEquations, so it " *
                "takes no tolerances. Omit abstol and reltol, or use another solver.",
        ))
    sensealg = SENSEALGS[message["sensealg"]](reltol > 0 ? reltol : 1.0e-6)
    limit_step = message["limit_step"]::Int == 1
    uses_lux = system isa CCNN.NeuralSystem && !(system.field.network isa CCNN.Perceptron)
    return SciMLIntegrator{T}(
        algorithm,
        sensealg,
        abstol,
        reltol,
        message["maxiters"],
        limit_step,
        uses_lux,
    )
end

is_implicit(algorithm) = hasproperty(algorithm, :linsolve) || hasproperty(algorithm, :algs)
is_bdf(algorithm) = nameof(parentmodule(typeof(algorithm))) === :OrdinaryDiffEqBDF

"""
Configure `algorithm` for adjoints. The pullbacks do not accept dual numbers, and with a lazy
interpolant SciMLSensitivity's gradients have errors of 1e-5 at any tolerance.
"""
function configure_for_adjoint(algorithm)
    if hasproperty(algorithm, :algs)
        return Base.
            typename(typeof(algorithm)).
            wrapper(configure_for_adjoint.(algorithm.algs), algorithm.choice_function)
    end
    hasproperty(algorithm, :lazy) && return remake(algorithm; lazy = Val(false))
    hasproperty(algorithm, :autodiff) || return algorithm
    return remake(algorithm; autodiff = AutoFiniteDiff(; fdtype = Val(:central)))
end

# Julia's threads would intercept Python's SIGINT.
CCNN.get_thread_count(::SciMLIntegrator) = 1

# An implicit solver would factor one matrix for a whole batch, and Lux sums a batch's gradients.
# A batch is one ODE problem, so its segments share their steps and fail together. The solution of a
# user's equations must not depend on the other segments.
function CCNN.select_element_type(
    integrator::SciMLIntegrator{T},
    system::System{T},
    count,
    task,
) where {T}
    is_scalar = count <= 2 ||
        is_implicit(integrator.algorithm) ||
        (integrator.uses_lux && task === :jacobian)
    is_scalar |= task === :solve && CCNN.has_user_units(system)
    return is_scalar || task === :segment_jacobian ? T : CCNN.lanes_type(T)
end

mutable struct SciMLWorker{V, T, S}
    const integrator::SciMLIntegrator{T}
    const ode::BatchODE{V, S}
    const equations::Any
    const p::Vector{T}
    const x::Vector{V}
    const λ::Vector{V}
    const state_solution::Ref{Any}
    variational::Any
end

function CCNN.create_worker(integrator::SciMLIntegrator{T}, batch::Batch{V}) where {T, V}
    integrator.sensealg isa BacksolveAdjoint &&
        CCNN.has_memory(batch.system) &&
        throw(UnsupportedSettingError(
            "unstable_adjoint",
            "BacksolveAdjoint integrates the state backwards, which is unstable for a model with " *
                "memory. Use sensealg=\"GaussAdjoint\".",
        ))
    (; state_count, parameter_count) = sizes(batch.system)
    ode, x, λ = BatchODE(batch), allocate_buffer(V, state_count), allocate_buffer(V, state_count)
    # The system holds the parameters. SciML needs only their number.
    p = zeros(T, parameter_count)
    return SciMLWorker(
        integrator,
        ode,
        build_state_function(ode, T),
        p,
        x,
        λ,
        Ref{Any}(nothing),
        nothing,
    )
end

CCNN.get_batch(worker::SciMLWorker) = worker.ode.batch

"Select `interval_range`, and return the keyword arguments of `solve` for it."
function prepare_solve!(worker::SciMLWorker{V, T}, interval_range, dt) where {V, T}
    (; integrator, ode) = worker
    ode.interval_range = interval_range
    load_interval!(ode.batch, first(interval_range))
    step_count, adaptive = CCNN.count_substeps(maximum(ode.batch.spans), dt), integrator.abstol > 0
    # An implicit solver's Newton iterations need a tolerance at fixed steps too.
    newton_tolerance = sqrt(eps(T))
    # Some BDF methods accept their first step unchecked, and it has first order.
    first_step_factor = adaptive && is_bdf(integrator.algorithm) ? sqrt(integrator.reltol) : 1
    abstol = CCNN.has_relative_abstol(ode.batch.system) ?
        T.(vec(ode.batch.abstol)) :
        adaptive ? integrator.abstol : newton_tolerance
    step_limit = maximum(
        l -> CCNN.get_step_limit(ode.batch, integrator.maxiters, l),
        1:lane_count(V),
    )
    return (;
        adaptive,
        dt = T(first_step_factor / step_count),
        dtmax = T(integrator.limit_step ? 1 / step_count : 1),
        abstol,
        reltol = adaptive ? integrator.reltol : newton_tolerance,
        maxiters = length(interval_range) * (adaptive ? step_limit : 2 * Int(step_count) + 2),
        tstops = T.(1:length(interval_range)),
        verbose = SciMLLogging.None(),
    )
end

"Solve `f` from `x` over the current range. The solution is `dense`, or saved only at the nodes."
function integrate(worker::SciMLWorker{V, T}, @nospecialize(f), x, options, dense) where {V, T}
    problem = ODEProblem{true}(f, x, (zero(T), last(options.tstops)), worker.p)
    saveat = dense ? T[] : options.tstops
    return solve(
        problem,
        worker.integrator.algorithm;
        options...,
        saveat,
        dense,
        save_everystep = dense,
    )
end

"The solution at each node after the first, and NaN from where it failed."
function get_node_states(solution, nodes::Vector{T}) where {T}
    t, u = solution.t::Vector{T}, solution.u::Vector{Vector{T}}
    last_time = successful_retcode(solution) ? T(Inf) : last(t)
    return map(s -> s <= last_time ? u[searchsortedlast(t, s + 100eps(s))] : T(NaN) * u[1], nodes)
end

"""
Solve each continuous range in turn, and call `f(interval_range, options, solution, states)`.
`worker.x` must hold the initial state.
"""
function foreach_interval_range(f::F, worker::SciMLWorker{V, T}, dt, dense) where {F, V, T}
    batch = CCNN.get_batch(worker)
    x, node = pack!(zeros(T, length(worker.x) * lane_count(V)), worker.x), 0
    while node < batch.interval_count
        interval_range = find_continuous_range(batch, node)
        options = prepare_solve!(worker, interval_range, dt)
        solution = integrate(worker, worker.equations, x, options, dense)
        states = get_node_states(solution, options.tstops)::Vector{Vector{T}}
        solution.retcode == SciMLBase.ReturnCode.MaxIters && fill!(batch.step_limited, true)
        f(interval_range, options, solution, states)
        x, node = states[end], last(interval_range) + 1
    end
end

"Move to `node`, with the solver's state `x`."
function load_node!(worker::SciMLWorker, node, x)
    load_interval!(CCNN.get_batch(worker), node)
    return unpack!(worker.x, x)
end

function CCNN.visit_nodes!(f::F, worker::SciMLWorker, dt) where {F}
    CCNN.initialize!(worker.x, CCNN.get_batch(worker))
    f(worker.x)
    foreach_interval_range(worker, dt, false) do interval_range, _, _, states
        for (interval, x) in zip(interval_range, states)
            f(load_node!(worker, interval + 1, x))
        end
    end
end

"Pull the `cotangents` at the current range's nodes back to its initial state and the parameters."
function pullback_interval_range(
    integrator::SciMLIntegrator,
    @nospecialize(solution),
    cotangents,
    options,
)
    (; algorithm, sensealg) = integrator
    integrator.uses_lux &&
        return CCNN.lux_pullback(solution.prob, cotangents, algorithm, sensealg, options)
    dgdu_discrete(out, _, _, _, node) = copyto!(out, cotangents[node])
    t = options.tstops
    if options.abstol isa Vector
        # The adjoint state has the cotangents' units.
        peak = maximum(cotangent -> maximum(abs, cotangent), cotangents)
        options = (; options..., abstol = 1.0e-3 *
            integrator.reltol *
            (peak > 0 ? peak : one(peak)))
    end
    return adjoint_sensitivities(solution, algorithm; sensealg, t, dgdu_discrete, options...)
end

function CCNN.add_loss_gradient!(g, worker::SciMLWorker{V, T}, dt) where {V, T}
    (; x, λ) = worker
    batch, checkpoints = CCNN.get_batch(worker), Tuple{UnitRange{Int}, Vector{T}, Any}[]
    CCNN.initialize!(x, batch)
    initial = copy(x)
    loss, store_solutions = Ref(CCNN.node_loss(batch, x)), batch.interval_count <= MAX_RANGE_LENGTH
    foreach_interval_range(worker, dt, store_solutions) do interval_range, _, solution, states
        push!(checkpoints, (interval_range, solution.prob.u0, store_solutions ? solution : nothing))
        for (interval, state) in zip(interval_range, states)
            loss[] += CCNN.node_loss(batch, load_node!(worker, interval + 1, state))
        end
    end
    isfinite(loss[]) || return Inf
    fill!(λ, zero(V))
    for (interval_range, start, stored_solution) in Iterators.reverse(checkpoints)
        options = prepare_solve!(worker, interval_range, dt)
        solution = store_solutions ?
            stored_solution :
            integrate(worker, worker.equations, start, options, true)
        states = get_node_states(solution, options.tstops)::Vector{Vector{T}}
        cotangents = map(similar, states)
        for k in reverse(eachindex(states))
            CCNN.node_pullback!(λ, g, batch, load_node!(worker, interval_range[k] + 1, states[k]))
            pack!(cotangents[k], λ)
            fill!(λ, zero(V))
        end
        x̄, p̄ = pullback_interval_range(worker.integrator, solution, cotangents, options)
        unpack!(λ, convert(Vector{T}, x̄)::Vector{T})
        view(g.data, g.offset .+ eachindex(worker.p)) .+= convert(Vector{T}, vec(p̄))::Vector{T}
    end
    load_interval!(batch, 0)
    CCNN.node_pullback!(λ, g, batch, initial)
    CCNN.initialize_gradient!(g, batch, λ)
    return loss[]
end

function CCNN.add_normal_equations!(sums, worker::SciMLWorker{V, T}, dt) where {V, T}
    batch = CCNN.get_batch(worker)
    (; parameter_count, sensitive_count) = sizes(batch.system)
    if worker.variational === nothing
        implicit = is_implicit(worker.integrator.algorithm)
        f = build_sensitivity_function(worker.ode, T, worker.state_solution, implicit)
        worker.variational = (
            f,
            GramAccumulator{V}(batch.system),
            allocate_buffer(V, parameter_count, sensitive_count),
        )
    end
    f, gram, S = worker.variational::Tuple{Any, GramAccumulator{V}, Matrix{V}}
    CCNN.initialize!(worker.x, batch)
    CCNN.initialize_sensitivities!(S, batch, allocate_buffer(V, sensitive_count))
    CCNN.add_node_rows!(sums, gram, batch, worker.x, S)
    foreach_interval_range(worker, dt, true) do interval_range, options, solution, states
        if !all(isfinite, states[end])
            sums[size(sums, 1), size(sums, 1)] = NaN
            return
        end
        worker.state_solution[] = solution
        start = pack!(Vector{T}(undef, parameter_count * sensitive_count * lane_count(V)), S)
        if options.abstol isa Vector
            # `∂xᵢ/∂p` has the units of `xᵢ/p`, and its entries are ordered by lane, `p` and `i`.
            scales = 100 ./ max.(abs.(batch.system.p), 1)
            options = (; options..., abstol = vec(
                reshape(options.abstol, lane_count(V), 1, :) .* scales',
            ))
        end
        rows = get_node_states(integrate(worker, f, start, options, false), options.tstops)
        for (interval, x, row) in zip(interval_range, states, rows::Vector{Vector{T}})
            unpack!(S, row, parameter_count * sensitive_count)
            CCNN.add_node_rows!(sums, gram, batch, load_node!(worker, interval + 1, x), S)
        end
    end
    CCNN.flush!(sums, gram)
end
