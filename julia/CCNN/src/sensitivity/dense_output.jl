# Dense output for smooth systems. The stepper integrates a whole segment as one interval, and the
# samples are evaluated on each step's interpolant.

"The degree of the interpolants."
const INTERPOLANT_DEGREE = 4

"Per lane, the nodes `from + 1:to` that the last step contains, and the step's `end_time`."
struct StepNodeRange
    from::Vector{Int}
    to::Vector{Int}
    end_time::Vector{Float64}
    inverse_length::Vector{Float64}
end

StepNodeRange(count) = StepNodeRange(
    zeros(Int, count),
    zeros(Int, count),
    zeros(count),
    zeros(count),
)

"""
A [`StepperWorker`](@ref) with dense output. `interpolant` holds the last step's coefficients.

For the adjoint, the loss at the samples adds cotangents to each stage on the tape (`seeds`), to
each step's end state (`end_cotangents`), and to the output map's parameters (`output_gradient`).
"""
mutable struct DenseOutputWorker{V, T, S} <: AbstractAdjointWorker{V}
    const worker::StepperWorker{V, T, S}
    const stepper::Stepper{V, T, S}
    const λ::Vector{V}
    const x::Vector{V}
    const x̄::Vector{V}
    const interpolant::Matrix{V}
    const interpolant_cotangent::Matrix{V}
    const node_range::StepNodeRange
    const output_gradient::Matrix{T}
    seeds::Matrix{V}
    end_cotangents::Matrix{V}
end

function DenseOutputWorker(worker::StepperWorker{V, T}) where {V, T}
    (; state_count, sensitive_count, parameter_count) = sizes(get_batch(worker).system)
    return DenseOutputWorker(
        worker,
        worker.stepper,
        worker.λ,
        worker.x,
        allocate_buffer(V, sensitive_count),
        allocate_buffer(V, state_count, INTERPOLANT_DEGREE),
        allocate_buffer(V, sensitive_count, INTERPOLANT_DEGREE),
        StepNodeRange(lane_count(V)),
        allocate_buffer(T, parameter_count, 1),
        zeros(V, 0, 0),
        zeros(V, 0, 0),
    )
end

supports_dense_output(::AbstractIntegrator, _) = false
function supports_dense_output(integrator::RungeKutta, system)
    return integrator.abstol > 0 && !isempty(integrator.tableau.dense) && is_smooth(system)
end

interval_stride(dense_worker::DenseOutputWorker) = get_batch(dense_worker).interval_count

"Advance `node_range` to the stepper's time. Return the maximum node count of a lane."
function advance_range!(node_range::StepNodeRange, stepper::Stepper)
    (; from, to, end_time, inverse_length) = node_range
    (; grid, segments, segment_indices) = stepper.batch
    t, max_node_count = grid.t, 0
    @inbounds for (l, s) in enumerate(segment_indices)
        θ = stepper.state.elapsed[l]
        first_time = t[segments.first[s]]
        last_time = t[segments.last[s]]
        time = θ == 1 || is_finished(stepper) ?
            last_time :
            first_time + θ * (last_time - first_time)
        k = from[l] = to[l]
        while k < segments.last[s] && t[k + 1] <= time
            k += 1
        end
        inverse_length[l] = time > end_time[l] ? 1 / (time - end_time[l]) : 0.0
        to[l], end_time[l], max_node_count = k, time, max(max_node_count, k - from[l])
    end
    return max_node_count
end

"Set `node_range` to end at the stepper's time, after initialisation or a checkpoint."
function reset_range!(node_range::StepNodeRange, stepper::Stepper)
    (; grid, segments) = batch = stepper.batch
    for l in eachindex(node_range.to)
        s, θ = get_segment_index(batch, l), stepper.state.elapsed[l]
        first, last = segments.first[s], segments.last[s]
        time = node_range.end_time[l] = grid.t[first] + θ * (grid.t[last] - grid.t[first])
        passed_count = θ == 0 ? 1 : searchsortedlast(view(grid.t, first:last), time)
        node_range.from[l] = node_range.to[l] = θ == 1 ? last : first + passed_count - 1
    end
end

"Take one step, and call `f(x, σ)` at the samples in it, which lie `σ` steps before its end."
function step_dense_output!(f::F, dense_worker::DenseOutputWorker{V}) where {F, V}
    (; stepper, x, interpolant, node_range) = dense_worker
    (; batch, k, state) = stepper
    (; from, to, end_time, inverse_length) = node_range
    (; grid, nodes, active) = batch
    step!(stepper)
    (max_node_count = advance_range!(node_range, stepper)) == 0 && return nothing
    stepper.attempt_count = 0
    h, dense = stepper.lengths[stepper.step_count], stepper.integrator.tableau.dense
    for d in 1:INTERPOLANT_DEGREE
        combine_stages!(x, fill!(x, zero(V)), h, dense, (d - 1) * size(dense, 1), k, size(dense, 1))
        copy_short!(interpolant, (d - 1) * length(x), x, 0, length(x))
    end
    @inbounds for j in 1:max_node_count
        for l in 1:lane_count(V)
            active[l], nodes[l] = from[l] + j <= to[l], min(from[l] + j, to[l])
        end
        load_targets!(batch)
        σ = gather(l -> @inbounds((end_time[l] - grid.t[nodes[l]]) * inverse_length[l]), V)
        σ = ifless(σ, one(V), σ, one(V)) # clamps lanes whose step contains no node
        for i in eachindex(x)
            value = interpolant[i, INTERPOLANT_DEGREE]
            for d in (INTERPOLANT_DEGREE - 1):-1:1
                value = madd(value, σ, interpolant[i, d])
            end
            x[i] = madd(value, σ, state.x[i])
        end
        f(x, σ)
    end
end

function visit_nodes!(f::F, dense_worker::DenseOutputWorker, dt) where {F}
    stepper = dense_worker.stepper
    initialize!(stepper, dt, interval_stride(dense_worker))
    reset_range!(dense_worker.node_range, stepper)
    f(stepper.state.x)
    while !is_finished(stepper)
        stepper.step_count = 0
        step_dense_output!((x, _) -> f(x), dense_worker)
    end
end

"Take one step. Return the loss at its samples, and store that loss's cotangents."
function step_with_seeds!(dense_worker::DenseOutputWorker{V}) where {V}
    (; stepper, x̄, interpolant_cotangent, seeds, end_cotangents, output_gradient) = dense_worker
    batch, dense, step = stepper.batch, stepper.integrator.tableau.dense, stepper.step_count + 1
    @inbounds for i in eachindex(x̄)
        end_cotangents[i, step] = zero(V)
        for d in 1:INTERPOLANT_DEGREE
            interpolant_cotangent[i, d] = zero(V)
        end
    end
    loss = Ref(0.0)
    step_dense_output!(dense_worker) do x, σ
        loss[] += node_loss(batch, x)
        node_pullback!(fill!(x̄, zero(V)), Panel(output_gradient), batch, x)
        @inbounds for i in eachindex(x̄)
            term = x̄[i]
            end_cotangents[i, step] += term
            for d in 1:INTERPOLANT_DEGREE
                interpolant_cotangent[i, d] += (term *= σ)
            end
        end
    end
    h, slot_offset = stepper.lengths[step], (step - 1) * stage_count(stepper)
    @inbounds for j in axes(dense, 1), i in eachindex(x̄)
        sum = zero(V)
        for d in 1:INTERPOLANT_DEGREE
            sum = madd(dense[j, d], interpolant_cotangent[i, d], sum)
        end
        # A step's first stage is the previous step's last stage.
        seeds[i, slot_offset + j] = j == 1 && step > 1 ?
            madd(h, sum, seeds[i, slot_offset + 1]) :
            h * sum
    end
    return loss[]
end

function fill_tape!(dense_worker::DenseOutputWorker{V}, capacity) where {V}
    stepper, n = reserve!(dense_worker.stepper, capacity), length(dense_worker.x̄)
    if size(dense_worker.end_cotangents, 2) < capacity ||
            size(dense_worker.seeds, 2) <= capacity * stage_count(stepper)
        dense_worker.seeds = allocate_buffer(V, n, capacity * stage_count(stepper) + 1)
        dense_worker.end_cotangents = allocate_buffer(V, n, capacity)
    end
    clear_tape!(stepper)
    reset_range!(dense_worker.node_range, stepper)
    fill!(dense_worker.output_gradient, 0)
    loss = 0.0
    while stepper.step_count < capacity && !is_finished(stepper)
        loss += step_with_seeds!(dense_worker)
    end
    return loss
end

function reverse_sweep!(g, dense_worker::DenseOutputWorker)
    (; worker, stepper, λ, x̄, seeds, end_cotangents, output_gradient) = dense_worker
    stepper.step_count == 0 && return nothing
    system, last = stepper.batch.system, stepper.step_count * stage_count(stepper) + 1
    rhs_pullback!(x̄, system, copyto!(worker.k̄, view(seeds, :, last)), stepper.tape, last)
    @inbounds for i in eachindex(λ)
        λ[i] += x̄[i]
    end
    foreach_step_reversed(g, stepper, 1) do step
        @inbounds for i in eachindex(λ)
            λ[i] += end_cotangents[i, step]
        end
        pullback_step!(worker, step, seeds)
    end
    @inbounds @simd for i in axes(output_gradient, 1)
        g.data[g.offset + i] += output_gradient[i]
    end
end

"""
`JᵀJ` needs a row from every lane at once, so it comes from a solve whose steps end at every node.
The loss and `Jᵀr`, which determine the optimum, come from the dense output.
"""
function add_normal_equations!(sums, dense_worker::DenseOutputWorker{V, T}, dt) where {V, T}
    n = size(sums, 1)
    column, gradient = sums[:, n], allocate_buffer(T, n, 1)
    add_normal_equations!(sums, dense_worker.worker, dt)
    loss = add_loss_gradient!(Panel(gradient), dense_worker, dt)
    for i in 1:n
        sums[i, n] = column[i] + (i < n ? gradient[i] / 2 : loss)
    end
end
