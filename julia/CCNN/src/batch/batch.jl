"""
The concatenated records. Node `k` is at time `t[k]` from its record's start. Until the next
node, input `c` is `Σ inputs[d + 1, c, k] θᵈ` with `θ` from 0 to 1, so that a stage at the
end of an interval never reads the next held sample. `targets` is NaN where not observed,
and `weights` multiplies each output's residuals.
"""
struct Grid
    t::Vector{Float64}
    inputs::Array{Float64, 3}
    targets::Matrix{Float64}
    weights::Vector{Float64}
end

"""
Node ranges of a grid that are solved independently. Segment `s` runs from node `first[s]` to
`last[s]`, and its residuals count from node `scored[s]`. `contexts[:, s]` is its initial state,
or the encoder's input if `encoded`.
"""
struct Segments
    first::Vector{Int}
    scored::Vector{Int}
    last::Vector{Int}
    contexts::Matrix{Float64}
    encoded::Bool
end

"""
One segment per lane of `V`, advanced through their intervals in lockstep. `node` counts from 0
at each segment's start. An unused or finished lane gets intervals of zero length.

Lane `l` is at `nodes[l]` of the grid if `active[l]`. `targets` holds the observations there, and
`scored` is 1 where they enter the loss. `step_limited[l]` is set once the lane exceeds its step
limit. For a system in user units, `abstol[l, i]` is the initial absolute tolerance of state `i`.
"""
mutable struct Batch{V, S <: System}
    const system::S
    const grid::Grid
    segments::Segments
    segment_indices::Vector{Int}
    interval_count::Int
    node::Int
    const nodes::Vector{Int}
    const active::Vector{Bool}
    const spans::Vector{Float64}
    const targets::Vector{V}
    scored::V
    start::V
    span::V
    const polynomial::Matrix{V}
    const context::Vector{V}
    const u::Vector{V}
    const y::Vector{V}
    const tape::Matrix{V}
    const workspace::Any
    const step_limited::Vector{Bool}
    const abstol::Matrix{Float64}
end

"Allocate scratch space for a system whose initial state needs more than one tape column."
create_workspace(::System, _) = nothing

function Batch{V}(system::S, grid) where {V, S}
    (; input_count, output_count, context_size) = sizes(system)
    return Batch{V, S}(
        system,
        grid,
        Segments(Int[], Int[], Int[], zeros(0, 0), false),
        Int[],
        0,
        0,
        ones(Int, lane_count(V)),
        zeros(Bool, lane_count(V)),
        zeros(lane_count(V)),
        allocate_buffer(V, size(grid.targets, 1)),
        zero(V),
        zero(V),
        zero(V),
        allocate_buffer(V, size(grid.inputs, 1), input_count),
        allocate_buffer(V, context_size),
        allocate_buffer(V, input_count),
        allocate_buffer(V, output_count),
        allocate_tape(system, V, 1),
        create_workspace(system, V),
        zeros(Bool, lane_count(V)),
        zeros(lane_count(V), has_user_units(system) ? sizes(system).state_count : 0),
    )
end

"Return the segment in lane `l`. Unused lanes repeat the last segment, so they stay finite."
@inline get_segment_index(batch::Batch, l) = @inbounds batch.segment_indices[min(l, end)]

function assign_segments!(batch::Batch, segments, segment_indices)
    batch.segments, batch.segment_indices = segments, segment_indices
    batch.interval_count = maximum(s -> segments.last[s] - segments.first[s], segment_indices)
    return batch
end

"Return the adaptive step limit per interval: `maxiters`, or its fraction of `step_budget`."
@inline function get_step_limit(batch::Batch, maxiters, l)
    has_user_units(batch.system) || return maxiters
    (; first, last), s = batch.segments, get_segment_index(batch, l)
    return max(maxiters, batch.system.step_budget ÷ max(last[s] - first[s], 1))
end

"Set `batch.abstol` for the assigned segments. Standardised systems use the integrator's."
initialize_tolerances!(_, ::Batch, _, _) = nothing

"Load the observations at the lanes' nodes."
@inline function load_targets!(batch::Batch{V}) where {V}
    (; grid, segments, nodes, active, targets) = batch
    @inbounds for i in eachindex(targets)
        targets[i] = gather(l -> @inbounds(grid.targets[i, nodes[l]]), V)
    end
    batch.scored = gather(V) do l
        @inbounds active[l] & (nodes[l] >= segments.scored[get_segment_index(batch, l)])
    end
end

"Move to `node`, and load the next `stride` intervals as a single interval."
function load_interval!(batch::Batch{V}, node, stride = 1) where {V}
    (; grid, segments, nodes, active, spans) = batch
    batch.node = node
    @inbounds for l in 1:lane_count(V)
        s = get_segment_index(batch, l)
        target_node, last = segments.first[s] + node, segments.last[s]
        k = nodes[l] = min(target_node, last)
        active[l] = l <= length(batch.segment_indices) && target_node <= last
        spans[l] = active[l] ? grid.t[min(k + stride, last)] - grid.t[k] : 0.0
    end
    load_targets!(batch)
    batch.start = gather(l -> @inbounds(grid.t[nodes[l]]), V)
    batch.span = gather(l -> @inbounds(spans[l]), V)
    @inbounds for c in axes(grid.inputs, 2), d in axes(grid.inputs, 1)
        batch.polynomial[d, c] = gather(l -> @inbounds(grid.inputs[d, c, nodes[l]]), V)
    end
    return nothing
end

"The input at the fraction `θ` of the current interval."
@inline function evaluate_input!(batch::Batch, θ)
    (; u, polynomial) = batch
    @inbounds for c in eachindex(u)
        value = polynomial[end, c]
        for d in (size(polynomial, 1) - 1):-1:1
            value = madd(value, θ, polynomial[d, c])
        end
        u[c] = value
    end
    return u
end

"The right-hand side, closed over the input, at the fraction `θ` of the current interval."
@inline function evaluate_rhs!(dx, batch::Batch, x, θ, tape, slot)
    rhs!(
        dx,
        batch.system,
        x,
        evaluate_input!(batch, θ),
        madd(θ, batch.span, batch.start),
        tape,
        slot,
    )
end

"Move to the segments' first nodes, and set `x` to their initial states."
function initialize!(x, batch::Batch{V}, stride = 1) where {V}
    (; contexts, encoded) = batch.segments
    target = encoded ? batch.context : x
    for i in eachindex(target)
        target[i] = gather(l -> contexts[i, get_segment_index(batch, l)], V)
    end
    fill!(batch.step_limited, false)
    load_interval!(batch, 0, stride)
    encoded && encode_state!(x, batch)
    return nothing
end

"Add to `g` the pullback of `x̄` through the batch's last [`initialize!`](@ref)."
function initialize_gradient!(g, batch::Batch, x̄)
    batch.segments.encoded && encode_state_gradient!(g, batch, x̄)
    return nothing
end

"Compute the initial state. A system that reads the grid overrides this and its gradient."
encode_state!(x, batch::Batch) = initial_state!(x, batch.system, batch.context, batch.tape)
function encode_state_gradient!(g, batch::Batch, x̄)
    return initial_state_gradient!(g, batch.system, batch.context, x̄, batch.tape)
end

"The outputs at the current node."
@inline function evaluate_outputs!(batch::Batch{V}, x) where {V}
    observe!(batch.y, batch.system, x, evaluate_input!(batch, zero(V)), batch.start, batch.tape)
    return batch.y
end

"""
The outputs at every node, and the states at the nodes in `save_indices`. The segments' columns
are concatenated. `step_limited` is 1 for each segment that exceeded its step limit.
"""
struct SimulationResult
    outputs::Matrix{Float64}
    states::Matrix{Float64}
    saved_counts::Vector{Int}
    output_offsets::Vector{Int}
    state_offsets::Vector{Int}
    step_limited::Vector{Int}
end

function SimulationResult(system::System, grid, segments, subset, save_indices)
    saved_counts = zeros(Int, length(grid.t) + 1)
    for k in save_indices
        saved_counts[k + 1] = 1
    end
    cumsum!(saved_counts, saved_counts)
    output_offsets, state_offsets = zero(segments.first), zero(segments.first)
    output_columns = state_columns = 0
    for s in subset
        first, last = segments.first[s], segments.last[s]
        output_offsets[s] = output_columns - first + 1
        state_offsets[s] = state_columns - saved_counts[first]
        output_columns += last - first + 1
        state_columns += saved_counts[last + 1] - saved_counts[first]
    end
    return SimulationResult(
        fill(NaN, sizes(system).output_count, output_columns),
        fill(NaN, sizes(system).state_count, state_columns),
        saved_counts,
        output_offsets,
        state_offsets,
        zero(segments.first),
    )
end

function record!(result::SimulationResult, batch::Batch, x)
    y = evaluate_outputs!(batch, x)
    for (l, s) in enumerate(batch.segment_indices)
        batch.active[l] || continue
        k = batch.nodes[l]
        for i in eachindex(y)
            result.outputs[i, result.output_offsets[s] + k] = lane(y[i], l)
        end
        saved_count = result.saved_counts[k + 1]
        saved_count > result.saved_counts[k] || continue
        for i in eachindex(x)
            result.states[i, result.state_offsets[s] + saved_count] = lane(x[i], l)
        end
    end
end
