"""
The time-delay network, `y[k] = linear(a) + network(a)`, where `a` holds the outputs from
`y[k - 1]` back to `y[k - output_lags]` and then the inputs from `u[k]` back to `u[k - input_lags]`.

Its state is two shift registers, newest sample first: the outputs and then the inputs. It has no
`rhs!`, and runs by [`Recurrence`](@ref).
"""
struct TDNN{T} <: System{T}
    sizes::Sizes
    block::Block{T, Perceptron{T}}
    feedback_count::Int
end

function TDNN{T}(; output_count, input_count, output_lags, input_lags, widths) where {T}
    sensitive_count = output_count * max(output_lags, 1)
    input_register_size = input_count * (input_lags + 1)
    block = Block{T}(output_count * output_lags + input_register_size, output_count, 0; widths)
    dimensions = Sizes(;
        state_count = sensitive_count + input_register_size,
        sensitive_count,
        input_count,
        output_count,
        parameter_count = count_parameters(block),
        tape_height = 2block.value_row_count + 1,
    )
    return TDNN{T}(dimensions, block, output_count * output_lags)
end

get_parameter_blocks(system::TDNN) = get_parameter_blocks(system.block)
load_parameters!(system::TDNN, p) = load_parameters!(system.block, p)

"The integrator of a discrete-time system: one evaluation per sample."
struct Recurrence <: AbstractIntegrator end

"The number of samples between checkpoints. The adjoint recomputes the samples in between."
const CHECKPOINT_INTERVAL = 64

mutable struct TDNNWorker{V, T}
    const batch::Batch{V, TDNN{T}}
    const x::Vector{V}
    const λ::Vector{V}
    const tape::Matrix{V}
    const feedback_jacobian::Matrix{V}
    gram::Union{Nothing, GramAccumulator{V}}
    S::Matrix{V}
end

function create_worker(::Recurrence, batch::Batch{V}) where {V}
    (; state_count, sensitive_count, output_count) = sizes(batch.system)
    x = allocate_buffer(V, state_count)
    λ = allocate_buffer(V, sensitive_count)
    feedback_jacobian = allocate_buffer(V, output_count, sensitive_count)
    tape = allocate_tape(batch.system, V, CHECKPOINT_INTERVAL)
    return TDNNWorker(batch, x, λ, tape, feedback_jacobian, nothing, zeros(V, 0, 0))
end

get_batch(worker::TDNNWorker) = worker.batch

"""
Advance by one sample, and return a mask that is 1 in the lanes that had one. The other lanes get
zero outputs, so that a finished lane cannot diverge.
"""
function advance!(worker::TDNNWorker{V}, slot) where {V}
    (; batch, x, tape) = worker
    (; block, feedback_count) = batch.system
    (; state_count, sensitive_count, input_count, output_count) = sizes(batch.system)
    (; a, f) = get_tape_offsets(block, tape, slot)
    active_mask = ifless(zero(V), batch.span, one(V), zero(V))
    load_interval!(batch, batch.node + 1)
    copyto!(
        x,
        sensitive_count + input_count + 1,
        x,
        sensitive_count + 1,
        state_count - sensitive_count - input_count,
    )
    copyto!(x, sensitive_count + 1, evaluate_input!(batch, zero(V)), 1, input_count)
    copyto!(tape, a + 1, x, 1, feedback_count)
    copyto!(tape, a + feedback_count + 1, x, sensitive_count + 1, state_count - sensitive_count)
    forward!(block, tape, slot)
    copyto!(x, output_count + 1, x, 1, sensitive_count - output_count)
    for i in 1:output_count
        x[i] = tape[f + i] = active_mask * tape[f + i]
    end
    return active_mask
end

function visit_nodes!(f::F, worker::TDNNWorker, _) where {F}
    initialize!(worker.x, worker.batch)
    f(worker.x)
    for _ in 1:worker.batch.interval_count
        advance!(worker, 1)
        f(worker.x)
    end
end

"Pull `worker.λ` back through the sample in `slot`."
function pullback_step!(worker::TDNNWorker{V}, slot) where {V}
    (; batch, λ, tape) = worker
    (; block, feedback_count) = batch.system
    (; sensitive_count, output_count) = sizes(batch.system)
    (; ā, f̄) = get_tape_offsets(block, tape, slot)
    copyto!(tape, f̄ + 1, λ, 1, output_count)
    pullback!(block, tape, slot, feedback_count)
    for i in 1:sensitive_count
        shifted = i + output_count <= sensitive_count ? λ[i + output_count] : zero(V)
        λ[i] = i <= feedback_count ? shifted + tape[ā + i] : shifted
    end
end

"Return the batch's free-run loss, and add its gradient to `g`, by backpropagation through time."
function add_loss_gradient!(g, worker::TDNNWorker{V}, dt) where {V}
    (; batch, x, λ, tape) = worker
    block, output_count = batch.system.block, sizes(batch.system).output_count
    checkpoints, loss = Vector{V}[], Ref(0.0)
    visit_nodes!(worker, dt) do state
        batch.node % CHECKPOINT_INTERVAL == 0 && push!(checkpoints, copy(state))
        loss[] += node_loss(batch, state)
    end
    isfinite(loss[]) || return Inf
    fill!(λ, zero(V))
    for checkpoint in reverse(eachindex(checkpoints))
        first_node = (checkpoint - 1) * CHECKPOINT_INTERVAL
        slots = 1:min(CHECKPOINT_INTERVAL, batch.interval_count - first_node)
        load_interval!(batch, first_node)
        copyto!(x, checkpoints[checkpoint])
        foreach(slot -> advance!(worker, slot), slots)
        for slot in reverse(slots)
            load_interval!(batch, first_node + slot)
            copyto!(x, 1, tape, get_tape_offsets(block, tape, slot).f + 1, output_count)
            node_pullback!(λ, g, batch, x)
            pullback_step!(worker, slot)
        end
        gradient!(g, block, tape, slots)
    end
    return loss[]
end

"Propagate the sensitivities over one sample: `S[k] = ∂f/∂p + Σⱼ S[k - j] ∂f/∂y[k - j]`."
function propagate_sensitivities!(worker::TDNNWorker{V}, active_mask) where {V}
    (; batch, tape, feedback_jacobian, S) = worker
    (; block, feedback_count) = batch.system
    (; parameter_count, sensitive_count, output_count) = sizes(batch.system)
    (; ā, f̄) = get_tape_offsets(block, tape, 1)
    newest_size = output_count * parameter_count
    copyto!(S, newest_size + 1, S, 1, sensitive_count * parameter_count)
    fill!(view(S, 1:newest_size), zero(V))
    for i in 1:output_count
        for j in 1:output_count
            tape[f̄ + j] = i == j ? active_mask : zero(V)
        end
        pullback!(block, tape, 1, feedback_count)
        gradient!(Panel(S, (i - 1) * parameter_count), block, tape, 1:1)
        for j in 1:feedback_count
            feedback_jacobian[i, j] = tape[ā + j]
        end
    end
    add_outer_product!(
        Panel(S),
        Panel(S, newest_size),
        Panel(feedback_jacobian),
        parameter_count,
        output_count,
        feedback_count,
    )
end

function add_normal_equations!(sums, worker::TDNNWorker{V}, _) where {V}
    (; batch, x) = worker
    if worker.gram === nothing
        (; parameter_count, sensitive_count, output_count) = sizes(batch.system)
        worker.gram = GramAccumulator{V}(batch.system)
        worker.S = allocate_buffer(V, parameter_count, sensitive_count + output_count)
    end
    gram, S = worker.gram::GramAccumulator{V}, fill!(worker.S, zero(V))
    initialize!(x, batch)
    add_node_rows!(sums, gram, batch, x, S)
    for _ in 1:batch.interval_count
        propagate_sensitivities!(worker, advance!(worker, 1))
        add_node_rows!(sums, gram, batch, x, S)
    end
    flush!(sums, gram)
end
