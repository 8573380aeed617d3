# Exact derivatives of the accepted steps, with their lengths held fixed. The adjoint and the
# forward sensitivities both use reverse sweeps over the tape, so a system implements only
# pullbacks.

"Bytes of tape for each thread. The adjoint of a longer segment recomputes from checkpoints."
const MAX_TAPE_BYTES = Ref(2^25)

"The number of steps in one matrix product of the weight gradient."
const SWEEP_STEP_COUNT = 8

"A worker with a [`Stepper`](@ref), `fill_tape!`, `reverse_sweep!` and `interval_stride`."
abstract type AbstractAdjointWorker{V} end

"""
A stepper whose steps end at every node, with buffers for its derivatives. The larger buffers are
allocated on first use.
"""
mutable struct StepperWorker{V, T, S} <: AbstractAdjointWorker{V}
    const stepper::Stepper{V, T, S}
    const λ::Vector{V}
    const k̄::Vector{V}
    const X̄::Matrix{V}
    const x::Vector{V}
    gram::Union{Nothing, GramAccumulator{V}}
    S::Matrix{V}
    S_next::Matrix{V}
    transition::Matrix{V}
end

function create_worker(integrator::RungeKutta, batch::Batch{V}) where {V}
    (; state_count, sensitive_count) = sizes(batch.system)
    λ = allocate_buffer(V, sensitive_count)
    k̄ = allocate_buffer(V, sensitive_count)
    x = allocate_buffer(V, state_count)
    X̄ = allocate_buffer(V, sensitive_count, length(integrator.tableau.b))
    unallocated = zeros(V, 0, 0)
    return StepperWorker(
        Stepper(integrator, batch),
        λ,
        k̄,
        X̄,
        x,
        nothing,
        unallocated,
        unallocated,
        unallocated,
    )
end

get_batch(worker::AbstractAdjointWorker) = worker.stepper.batch
interval_stride(::StepperWorker) = 1

"Solve the batch, calling `f(x)` at each node."
function visit_nodes!(f::F, worker::StepperWorker, dt) where {F}
    stepper = worker.stepper
    initialize!(stepper, dt, 1)
    f(stepper.state.x)
    while !is_finished(stepper)
        stepper.step_count = 0
        step!(stepper) && f(stepper.state.x)
    end
end

"Pull `worker.λ` back through one step of the tape. `seeds` adds to the stages' cotangents."
function pullback_step!(worker::StepperWorker, step, seeds = nothing)
    (; stepper, λ, k̄, X̄) = worker
    (; a, b) = stepper.integrator.tableau
    h, slot_offset = stepper.lengths[step], (step - 1) * length(b)
    @inbounds for i in length(b):-1:1
        for n in eachindex(λ)
            sum = b[i] * λ[n]
            for j in (i + 1):length(b)
                sum = madd(a[i, j], X̄[n, j], sum)
            end
            k̄[n] = seeds === nothing ? h * sum : madd(h, sum, seeds[n, slot_offset + i])
        end
        a[i, i] == 0 || apply_inverse!(k̄, stepper.newton, slot_offset + i; transposed = true)
        rhs_pullback!(view(X̄, :, i), stepper.batch.system, k̄, stepper.tape, slot_offset + i)
    end
    @inbounds for i in eachindex(b), n in eachindex(λ)
        λ[n] += X̄[n, i]
    end
end

"Add to `g` the parameter gradient of `steps` and of the `extra_slot_count` following slots."
function steps_gradient!(g, stepper::Stepper, steps, extra_slot_count = 0)
    slots = ((first(steps) - 1) * stage_count(stepper) + 1):(
            last(steps) * stage_count(stepper) + extra_slot_count
        )
    rhs_gradient!(g, stepper.batch.system, stepper.tape, slots)
end

"""
Call `pull_back!(step)` from the tape's last step to its first, and add the parameter gradient to
`g`. That includes `extra_slot_count` slots after the last step, which are already pulled back.
"""
function foreach_step_reversed(pull_back!::F, g, stepper::Stepper, extra_slot_count) where {F}
    for last_step in stepper.step_count:(-SWEEP_STEP_COUNT):1
        steps = max(1, last_step - SWEEP_STEP_COUNT + 1):last_step
        for step in reverse(steps)
            pull_back!(step)
        end
        steps_gradient!(g, stepper, steps, last_step == stepper.step_count ? extra_slot_count : 0)
    end
end

"Pull `worker.λ` back through the whole tape, adding the loss's cotangent at each node."
function reverse_sweep!(g, worker::StepperWorker)
    (; stepper, λ, x) = worker
    foreach_step_reversed(g, stepper, 0) do step
        if stepper.reached_nodes[step] > 0
            load_interval!(stepper.batch, stepper.reached_nodes[step])
            copyto!(x, 1, stepper.end_states, (step - 1) * length(x) + 1, length(x))
            node_pullback!(λ, g, stepper.batch, x)
        end
        pullback_step!(worker, step)
    end
end

"Take up to `capacity` steps from the current state. Return the loss at the nodes reached."
function fill_tape!(worker::StepperWorker, capacity)
    stepper = reserve!(worker.stepper, capacity)
    clear_tape!(stepper)
    loss = 0.0
    while stepper.step_count < capacity && !is_finished(stepper)
        step!(stepper) && (loss += node_loss(stepper.batch, stepper.state.x))
    end
    return loss
end

"Estimate the number of steps to keep on the tape, within `MAX_TAPE_BYTES`."
function tape_capacity(stepper::Stepper{V}, dt) where {V}
    (; batch, integrator) = stepper
    (; tape_height, state_count) = sizes(batch.system)
    bytes = sizeof(V) *
        stage_count(stepper) *
        (tape_height + integrator.tableau.implicit * state_count^2)
    steps_per_interval = integrator.abstol > 0 ? 4.0 : count_substeps(maximum(batch.spans), dt)
    estimated_count = nextpow(
        2,
        ceil(Int, min(max(steps_per_interval * batch.interval_count, 64), 2^20)),
    )
    return clamp(MAX_TAPE_BYTES[] ÷ bytes, 1, estimated_count)
end

"Return the batch's loss, and add its gradient to `g`, by the discrete adjoint."
function add_loss_gradient!(g, worker::AbstractAdjointWorker{V}, dt) where {V}
    (; stepper, λ) = worker
    (; batch, state) = stepper
    initialize!(stepper, dt, interval_stride(worker))
    capacity = tape_capacity(stepper, dt)
    loss, initial = node_loss(batch, state.x), copy(state.x)
    checkpoints = Tuple{Int, Int, IntegratorState{V}}[]
    while true
        checkpoint = (
            batch.node,
            stepper.attempt_count,
            copy!(IntegratorState{V}(batch.system), state),
        )
        loss += fill_tape!(worker, capacity)
        isfinite(loss) || return Inf
        is_finished(stepper) && break
        push!(checkpoints, checkpoint)
    end
    fill!(λ, zero(V))
    reverse_sweep!(g, worker)
    for (node, attempt_count, saved) in Iterators.reverse(checkpoints)
        load_interval!(batch, node, stepper.stride)
        stepper.attempt_count = attempt_count
        copy!(state, saved)
        fill_tape!(worker, capacity)
        reverse_sweep!(g, worker)
    end
    load_interval!(batch, 0)
    node_pullback!(λ, g, batch, initial)
    initialize_gradient!(g, batch, λ)
    return loss
end

"""
Propagate the sensitivities over the steps on the tape: `S ← S Φₓᵀ + Φₚᵀ`, where `Φ` is their state
transition map. One reverse sweep per state gives a row of `Φₓ` and `Φₚ`. That is far cheaper than
a pushforward per parameter, since there are fewer states than parameters.
"""
function propagate_sensitivities!(worker::StepperWorker{V}) where {V}
    (; stepper, λ, S, S_next, transition) = worker
    fill!(S_next, zero(V))
    for i in eachindex(λ)
        set_unit_vector!(λ, i)
        for step in stepper.step_count:-1:1
            pullback_step!(worker, step)
        end
        steps_gradient!(Panel(S_next, (i - 1) * size(S_next, 1)), stepper, 1:stepper.step_count)
        @inbounds for j in eachindex(λ)
            transition[i, j] = λ[j]
        end
    end
    count = sizes(stepper.batch.system).parameter_count
    add_outer_product!(Panel(S_next), Panel(S), Panel(transition), count, length(λ), length(λ))
    worker.S, worker.S_next = S_next, S
    return clear_tape!(stepper)
end

"Add the batch's residual rows to the Gram matrix `sums`, by forward sensitivities."
function add_normal_equations!(sums, worker::StepperWorker{V}, dt) where {V}
    stepper = reserve!(worker.stepper, SWEEP_STEP_COUNT)
    batch, x = stepper.batch, stepper.state.x
    if worker.gram === nothing
        (; parameter_count, sensitive_count) = sizes(batch.system)
        worker.gram = GramAccumulator{V}(batch.system)
        worker.S = allocate_buffer(V, parameter_count, sensitive_count)
        worker.S_next = allocate_buffer(V, parameter_count, sensitive_count)
        worker.transition = allocate_buffer(V, sensitive_count, sensitive_count)
    end
    gram = worker.gram::GramAccumulator{V}
    initialize!(stepper, dt, 1)
    initialize_sensitivities!(worker.S, batch, worker.λ)
    add_node_rows!(sums, gram, batch, x, worker.S)
    while !is_finished(stepper)
        observed = step!(stepper) && is_scored(batch)
        (observed || stepper.step_count == SWEEP_STEP_COUNT) && propagate_sensitivities!(worker)
        observed && add_node_rows!(sums, gram, batch, x, worker.S)
    end
    flush!(sums, gram)
end
