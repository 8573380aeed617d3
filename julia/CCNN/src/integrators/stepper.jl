"""
An ODE solver with its settings. It implements `create_worker(integrator, batch)`, and the worker
implements `visit_nodes!`, `add_loss_gradient!` and `add_normal_equations!`.
"""
abstract type AbstractIntegrator end

"""
The embedded engine's integrator. If `abstol` is zero, each interval is divided into equal steps
of at most the request's `dt`. Otherwise steps are adaptive, with `maxiters` attempts per interval.
"""
struct RungeKutta{T} <: AbstractIntegrator
    tableau::Tableau{T}
    abstol::T
    reltol::T
    maxiters::Int
end

"""
The state that determines all later steps: restoring it reproduces them exactly. `last_error` is a
binary logarithm, and NaN until an error has approached the tolerance. `abstol` has an entry for
each state if the states are in user units.
"""
struct IntegratorState{V}
    x::Vector{V}
    elapsed::Vector{Float64}
    proposed_step::Vector{Float64}
    last_error::Vector{Float64}
    abstol::Vector{V}
end

IntegratorState{V}(system::System) where {V} = IntegratorState{V}(
    allocate_buffer(V, sizes(system).state_count),
    zeros(lane_count(V)),
    zeros(lane_count(V)),
    zeros(lane_count(V)),
    allocate_buffer(V, has_user_units(system) ? sizes(system).state_count : 0),
)

function Base.copy!(to::IntegratorState, from::IntegratorState)
    copyto!(to.x, from.x)
    copyto!(to.elapsed, from.elapsed)
    copyto!(to.proposed_step, from.proposed_step)
    copyto!(to.last_error, from.last_error)
    copyto!(to.abstol, from.abstol)
    return to
end

"""
Steps a batch through its intervals. Each lane has its own step size, which is zero once the lane
has reached the interval's end. `stride` grid intervals are merged into one.

The tape holds the last `step_count` steps: their stages, lengths, end states, and the node that
each reached (0 for none).
"""
mutable struct Stepper{V, T, S}
    const batch::Batch{V, S}
    const integrator::RungeKutta{T}
    const state::IntegratorState{V}
    const fractions::Vector{Float64}
    const stage::Vector{V}
    const trial::Vector{V}
    const k::Matrix{V}
    const last_input::Vector{V}
    newton::NewtonSolver{V}
    tape::Matrix{V}
    end_states::Matrix{V}
    const lengths::Vector{V}
    const reached_nodes::Vector{Int}
    stride::Int
    step_count::Int
    attempt_count::Int
    first_stage_known::Bool
    evaluation_count::Int
end

function Stepper(integrator::RungeKutta, batch::Batch{V}) where {V}
    (; state_count, input_count) = sizes(batch.system)
    stepper = Stepper(
        batch,
        integrator,
        IntegratorState{V}(batch.system),
        zeros(lane_count(V)),
        allocate_buffer(V, state_count),
        allocate_buffer(V, state_count),
        allocate_buffer(V, state_count, length(integrator.tableau.c)),
        allocate_buffer(V, input_count),
        NewtonSolver{V}(0, 0),
        zeros(V, 0, 0),
        zeros(V, 0, 0),
        V[],
        Int[],
        1,
        0,
        0,
        false,
        0,
    )
    return reserve!(stepper, 1)
end

stage_count(stepper::Stepper) = length(stepper.integrator.tableau.b)

"Reserve tape capacity for `steps` steps."
function reserve!(stepper::Stepper{V}, steps) where {V}
    steps <= length(stepper.lengths) && return stepper
    system, tableau = stepper.batch.system, stepper.integrator.tableau
    n, slots = sizes(system).state_count, (steps - 1) * stage_count(stepper) + length(tableau.c)
    stepper.tape, stepper.end_states = allocate_tape(system, V, slots), allocate_buffer(V, n, steps)
    tableau.implicit && (stepper.newton = NewtonSolver{V}(n, slots))
    resize!(stepper.lengths, steps)
    resize!(stepper.reached_nodes, steps)
    return stepper
end

"Empty the tape. Its slots are then stale, so the next step evaluates its own first stage."
function clear_tape!(stepper::Stepper)
    stepper.step_count, stepper.first_stage_known = 0, false
    return nothing
end

function initialize!(stepper::Stepper, dt, stride)
    (; x, elapsed, proposed_step, last_error, abstol) = stepper.state
    initialize!(x, stepper.batch, stride)
    for i in eachindex(abstol)
        abstol[i] = gather(l -> stepper.batch.abstol[l, i], eltype(abstol))
    end
    stepper.stride = stride
    fill!(elapsed, 0)
    fill!(proposed_step, dt)
    fill!(last_error, NaN)
    stepper.attempt_count = 0
    return clear_tape!(stepper)
end

is_finished(stepper::Stepper) = stepper.batch.node >= stepper.batch.interval_count

"The number of equal steps of about `dt` or less in `span`. Rounding never adds a step."
@inline count_substeps(span, dt) = max(ceil(span / dt * (1 - 1.0e-9)), 1.0)

"Evaluate `count` stages of a step of length `h`, and leave its end in `trial`."
function attempt_step!(stepper::Stepper{V}, θ::V, dθ::V, h::V, count) where {V}
    (; batch, stage, k, tape, newton) = stepper
    (; a, b, c) = stepper.integrator.tableau
    x, slot_offset = stepper.state.x, stepper.step_count * length(b)
    stepper.evaluation_count & 1023 < count && check_deadline()
    @inbounds for i in (1 + stepper.first_stage_known):count
        combine_stages!(stage, x, h, a, (i - 1) * length(c), k, i - 1)
        derivative, stage_θ = view(k, :, i), madd(c[i], dθ, θ)
        if a[i, i] == 0
            evaluate_rhs!(derivative, batch, stage, stage_θ, tape, slot_offset + i)
        else
            hγ, tolerances = h * a[i, i], (stepper.state.abstol, stepper.integrator.reltol)
            solve_implicit_stage!(
                derivative,
                newton,
                batch,
                stage,
                x,
                hγ,
                stage_θ,
                tape,
                slot_offset + i,
                tolerances,
            )
        end
        stepper.evaluation_count += 1
    end
    combine_stages!(stepper.trial, x, h, b, 0, k, length(b))
end

"The mean square of the error estimate, in units of the tolerance."
function squared_error(stepper::Stepper{V}, h::V) where {V}
    (; tableau, reltol) = stepper.integrator
    (; trial, stage, k) = stepper
    x, sum = stepper.state.x, zero(V)
    combine_stages!(stage, fill!(stage, zero(V)), h, tableau.e, 0, k, length(tableau.e))
    # The raw estimate of a stiff component is far too large (Hosea and Shampine).
    tableau.implicit &&
        apply_inverse!(stage, stepper.newton, (stepper.step_count + 1) * stage_count(stepper))
    @inbounds for i in eachindex(x)
        abstol = has_user_units(stepper.batch.system) ?
            stepper.state.abstol[i] :
            stepper.integrator.abstol
        scaled = stage[i] / (abstol + reltol * lane_max(abs(x[i]), abs(trial[i])))
        sum = madd(scaled, scaled, sum)
    end
    return sum / length(x)
end

"Whether no state of lane `l` changes by its tolerance within `step`, at the first stage's rate."
function is_stationary(stepper::Stepper, l, step)
    (; x, abstol), reltol = stepper.state, stepper.integrator.reltol
    return all(eachindex(x)) do i
        step * abs(lane(stepper.k[i, 1], l)) <= lane(abstol[i], l) + reltol * abs(lane(x[i], l))
    end
end

@inline replace_lane(x::V, l, value) where {V} = gather(m -> m == l ? value : lane(x, m), V)

"""
Accept or reject a step, and propose the next. If any lane fails, that lane shortens its step and
all lanes retry, so no lane's steps depend on another's. The state of a lane that exceeds its step
limit, or whose step underflows, is set to NaN.
"""
function accept_step!(stepper::Stepper{V}, h::V) where {V}
    (; x, elapsed, proposed_step, last_error), batch = stepper.state, stepper.batch
    errors, order = squared_error(stepper, h), stepper.integrator.tableau.estimate_order
    stepper.attempt_count += 1
    accepted = true
    @inbounds for l in 1:lane_count(V)
        squared, step = Float64(lane(errors, l)), Float64(lane(h, l))
        step > 0 && !isnan(lane(x[1], l)) || continue
        maxiters, user_units = stepper.integrator.maxiters, has_user_units(batch.system)
        limited = stepper.attempt_count > maxiters &&
            stepper.attempt_count > get_step_limit(batch, maxiters, l)
        # Time is resolved more finely near an interval's start, where fast transients occur.
        underflow = step < 1.0e-14 * batch.spans[l] * (user_units ? max(elapsed[l], 1.0e-16) : 1)
        if user_units && underflow && !limited && squared < Inf && is_stationary(stepper, l, step)
            # The right-hand side is discontinuous within a step of minimal length. Accept the step.
            errors = replace_lane(errors, l, 0.0)
        elseif limited || underflow
            for i in eachindex(x)
                x[i] = replace_lane(x[i], l, NaN)
            end
            proposed_step[l], accepted, batch.step_limited[l] = Inf, false, limited
        elseif !(squared <= 1)
            shrink = isnan(squared) ? 0.2 : max(0.2, 0.9 * squared^(-0.5 / order))
            proposed_step[l], accepted = step * shrink, false
            isnan(last_error[l]) && (last_error[l] = 0)
        end
    end
    accepted && propose_step!(stepper.state, errors, h, 1 / order)
    return accepted
end

"""
PI control with the gains of Hairer's DOPRI5. That grows slowly from a short first step, so
deadbeat control is used until an error exceeds a tenth of the tolerance.
"""
@inline function propose_step!(state::IntegratorState{V}, errors::V, h::V, power) where {V}
    (; proposed_step, last_error) = state
    @inbounds for l in 1:lane_count(V)
        step, squared, last = Float64(lane(h, l)), Float64(lane(errors, l)), last_error[l]
        step > 0 && !isnan(squared) || continue
        error = approximate_log2(lane_max(squared, 1.0e-20)) / 2
        growth = 0.9 * approximate_exp2(power * (isnan(last) ? -error : 0.2 * last - 0.85 * error))
        next_step = step * ifless(growth, 10.0, growth, 10.0)
        # A step that was truncated at an interval's end must not reduce the proposal.
        proposed_step[l] = ifless(growth, 1.0, next_step, lane_max(proposed_step[l], next_step))
        last_error[l] = isnan(last) & (squared < 0.01) ? last : lane_max(error, -13.0)
    end
end

"Take one step onto the tape. Return whether it reached a node."
function step!(stepper::Stepper{V}) where {V}
    (; batch, fractions, k, last_input) = stepper
    (; x, elapsed, proposed_step) = stepper.state
    tableau, adaptive = stepper.integrator.tableau, stepper.integrator.abstol > 0
    θ = gather(l -> @inbounds(elapsed[l]), V)
    h = zero(V)
    stepper.first_stage_known &&
        copy_short!(k, 0, k, (length(tableau.c) - 1) * length(x), length(x))
    while true
        @inbounds for l in 1:lane_count(V)
            remaining = 1 - elapsed[l]
            fractions[l] = remaining / count_substeps(remaining * batch.spans[l], proposed_step[l])
        end
        dθ = gather(l -> @inbounds(fractions[l]), V)
        h = dθ * batch.span
        attempt_step!(stepper, θ, dθ, h, adaptive ? length(tableau.c) : length(tableau.b))
        (!adaptive || accept_step!(stepper, h)) && break
        stepper.first_stage_known = true
    end
    step = stepper.step_count += 1
    stepper.first_stage_known = adaptive && tableau.first_same_as_last
    @inbounds for i in eachindex(x)
        x[i] = stepper.end_states[i, step] = stepper.trial[i]
    end
    if has_relative_abstol(batch.system)
        abstol, ratios = stepper.state.abstol, batch.system.peak_ratios
        @inbounds for i in eachindex(x)
            abstol[i] = lane_max(abstol[i], ratios[i] * abs(x[i]))
        end
    end
    reached_node = true
    @inbounds for l in 1:lane_count(V)
        elapsed[l] = fractions[l] == 1 - elapsed[l] ? 1.0 : elapsed[l] + fractions[l]
        reached_node &= elapsed[l] == 1
    end
    if reached_node
        fill!(elapsed, 0)
        stepper.attempt_count = 0
        stepper.first_stage_known && copyto!(last_input, batch.u)
        load_interval!(batch, batch.node + stepper.stride, stepper.stride)
        # Where the input jumps, the last stage is no longer the next step's first.
        stepper.first_stage_known = stepper.first_stage_known &&
            last_input == evaluate_input!(batch, zero(V))
    end
    stepper.lengths[step], stepper.reached_nodes[step] = h, reached_node ? batch.node : 0
    return reached_node
end
