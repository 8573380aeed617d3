# A WaveNet on the segments of a grid: its loss, its gradient and its forecasts.

"The integrator of a [`WaveNet`](@ref), which evaluates the network without an ODE solver."
struct FeedForward <: AbstractIntegrator end

select_element_type(::FeedForward, ::System{T}, _, _) where {T} = lanes_type(T)

"""
A batch of segments, aligned so that their first scored nodes are at time `origin` of the
activations. `starts` holds the time of each lane's first node.
"""
mutable struct WaveNetWorker{V, T}
    const batch::Batch{V, WaveNet{T}}
    const starts::Vector{Int}
    origin::Int
    activations::Activations{V}
end

function create_worker(::FeedForward, batch::Batch{V}) where {V}
    return WaveNetWorker(batch, ones(Int, lane_count(V)), 1, Activations{V}(batch.system, 0))
end

get_batch(worker::WaveNetWorker) = worker.batch

"Return the maximum number of scored nodes in a segment of the batch."
function count_scored_nodes(worker::WaveNetWorker)
    (; segments, segment_indices) = worker.batch
    return maximum(s -> segments.last[s] - segments.scored[s] + 1, segment_indices)
end

"Align the segments, and reserve activations for `count` times from `origin`."
function align_segments!(worker::WaveNetWorker{V}, count) where {V}
    (; system, segments) = worker.batch
    worker.origin = receptive_field(system)
    for l in eachindex(worker.starts)
        s = get_segment_index(worker.batch, l)
        worker.starts[l] = max(worker.origin - (segments.scored[s] - segments.first[s]), 1)
    end
    capacity = worker.origin + count
    worker.activations.capacity < capacity &&
        (worker.activations = Activations{V}(system, capacity))
    return worker.activations
end

"Output `i` in its segment's own scale, `step` nodes after the first scored one, or NaN."
@inline function get_scaled_target(batch::Batch{V}, i, step) where {V}
    (; grid, segments) = batch
    return gather(V) do l
        s, output_count = get_segment_index(batch, l), size(grid.targets, 1)
        @inbounds begin
            k, offset = segments.scored[s] + step, segments.contexts[i, s]
            is_valid = l <= length(batch.segment_indices) &&
                segments.first[s] <= k <= segments.last[s]
            is_valid ? (grid.targets[i, k] - offset) / segments.contexts[output_count + i, s] : NaN
        end
    end
end

"Set the entries of `x` at time `t` for output `i`, `lag` samples earlier. NaN is unknown."
@inline function write_output!(worker::WaveNetWorker{V}, t, lag, i, y) where {V}
    (; tape, x), (; input_count, output_count) = worker.activations, sizes(worker.batch.system)
    offset = time_offset(x, t) + input_count + 2output_count * (1 - lag) + i
    infinity = convert(V, Inf)
    tape[offset] = ifless(y, infinity, y, zero(V))
    tape[offset + output_count] = ifless(y, infinity, one(V), zero(V))
end

"Set `x` at `times` from the grid. Outputs from the origin on are read only if `teacher_forcing`."
function load_times!(worker::WaveNetWorker{V}, times, teacher_forcing) where {V}
    (; batch, activations, origin, starts) = worker
    (; grid, segments) = batch
    (; input_count, output_count) = sizes(batch.system)
    for t in times
        for lag in batch.system.teacher_forcing:1, i in 1:output_count
            step = t - lag - origin
            write_output!(
                worker,
                t,
                lag,
                i,
                teacher_forcing || step < 0 ? get_scaled_target(batch, i, step) : convert(V, NaN),
            )
        end
        for l in eachindex(batch.nodes)
            s = get_segment_index(batch, l)
            k = segments.scored[s] + t - origin
            batch.nodes[l] = clamp(k, segments.first[s], segments.last[s])
        end
        for c in 1:input_count
            u = gather(l -> @inbounds(grid.inputs[1, c, batch.nodes[l]]), V)
            activations.tape[time_offset(activations.x, t) + c] = u
        end
    end
    apply_causal_mask!(activations.tape, activations.x, times, starts)
end

"""
The pinball loss of the head's `chunk`, whose cotangents it sets. It is `2 (q - [e < 0]) e` for
an error `e = y - prediction`, averaged over the quantiles `q`: for the median alone, `|e|`.
"""
function pinball_loss!(worker::WaveNetWorker{V}, chunk) where {V}
    (; batch, activations, origin) = worker
    (; tape, dense, dense_cotangents) = activations
    quantiles, sum, infinity = batch.system.quantiles, zero(V), convert(V, Inf)
    for (slot, t) in enumerate(chunk), i in 1:sizes(batch.system).output_count
        y = get_scaled_target(batch, i, t - origin)
        factor = convert(V, 2 * batch.grid.weights[i] / length(quantiles))
        weight, target = ifless(y, infinity, factor, zero(V)), ifless(y, infinity, y, zero(V))
        for (n, q) in enumerate(quantiles)
            row = (i - 1) * length(quantiles) + n
            e = target - tape[time_offset(dense[end], slot) + row]
            derivative = weight * ifless(e, zero(V), convert(V, q - 1), convert(V, q))
            tape[time_offset(dense_cotangents[end], slot) + row] = -derivative
            sum = madd(derivative, e, sum)
        end
    end
    return Float64(sum_lanes(sum))
end

"Return the batch's loss, and add its gradient to `g` unless that is `nothing`."
function add_loss_gradient!(g, worker::WaveNetWorker, _)
    net, count = worker.batch.system, count_scored_nodes(worker)
    activations, starts = align_segments!(worker, count), worker.starts
    times, loss = worker.origin .+ (0:(count - 1)), 0.0
    load_times!(worker, minimum(starts):last(times), net.teacher_forcing)
    trunk_forward!(net, activations, times, starts, false)
    for chunk in split_chunks(times)
        head_forward!(net, activations, chunk)
        loss += pinball_loss!(worker, chunk)
        g === nothing || head_gradient!(g, net, activations, chunk)
    end
    g === nothing || trunk_gradient!(g, net, activations, times, starts)
    return loss
end

batch_loss(worker::WaveNetWorker, dt) = add_loss_gradient!(nothing, worker, dt)

"""
Forecasts, in each segment's own scale. Segment `s` has a column for each scored node, after
`offsets[s]`. The feedback is an output's sorted `quantiles`, interpolated at the fractional
index in `ranks`.
"""
struct Forecast
    ranks::Matrix{Float64}
    offsets::Vector{Int}
    quantiles::Array{Float64, 3}
    outputs::Matrix{Float64}
end

"Record the quantiles of output `i` after `offset` on the tape, and return the feedback."
function record!(forecast::Forecast, worker::WaveNetWorker{V}, offset, i, step) where {V}
    (; batch, activations) = worker
    (; tape), (; segments) = activations, batch
    count = size(forecast.quantiles, 1)
    for sorted in 1:(count - 1), n in (offset + sorted):-1:(offset + 1)
        a, b = tape[n], tape[n + 1]
        tape[n], tape[n + 1] = ifless(b, a, b, a), ifless(b, a, a, b)
    end
    feedback = fill!(batch.spans, 0)
    for (l, s) in enumerate(batch.segment_indices)
        segments.scored[s] + step <= segments.last[s] || continue
        column = forecast.offsets[s] + step + 1
        for n in 1:count
            forecast.quantiles[n, i, column] = lane(tape[offset + n], l)
        end
        rank = forecast.ranks[i, column]
        n = clamp(floor(Int, rank), 1, max(count - 1, 1))
        low = forecast.quantiles[n, i, column]
        high = forecast.quantiles[min(n + 1, count), i, column]
        feedback[l] = forecast.outputs[i, column] = low + (rank - n) * (high - low)
    end
    return gather(l -> feedback[l], V)
end

"Move the receptive field that ends at time `t` to the front of the tape. Return its new end."
function slide_window!(worker::WaveNetWorker, t)
    (; tape, x, h) = worker.activations
    field = receptive_field(worker.batch.system)
    for signal_view in (h[1] === x ? h : [x; h])
        copy_times!(tape, signal_view, 1, signal_view, (t - field + 1):t)
    end
    worker.origin -= t - field
    worker.starts .= max.(worker.starts .- (t - field), 1)
    return field
end

"""
Forecast the batch, `block_size` nodes at a time. The outputs are unknown within a block, and are
fed back after it. Earlier activations are cached, so the cost per node is constant.
"""
function generate!(forecast::Forecast, worker::WaveNetWorker{V}, block_size) where {V}
    net, count = worker.batch.system, count_scored_nodes(worker)
    output_count, starts = sizes(net).output_count, worker.starts
    activations = align_segments!(worker, min(count, receptive_field(net) + 2block_size))
    t, feedback = worker.origin, Matrix{V}(undef, output_count, min(block_size, count))
    load_times!(worker, minimum(starts):t, false)
    for completed_count in 0:block_size:(count - 1)
        block_length = min(block_size, count - completed_count)
        t + block_length > activations.capacity && (t = slide_window!(worker, t))
        times = t:(t + block_length - 1)
        load_times!(worker, times .+ 1, false)
        trunk_forward!(net, activations, times, starts, completed_count > 0)
        for chunk in split_chunks(times)
            y = head_forward!(net, activations, chunk)
            for (slot, time) in enumerate(chunk), i in 1:output_count
                offset = time_offset(y, slot) + (i - 1) * length(net.quantiles)
                feedback[i, time - t + 1] = record!(
                    forecast,
                    worker,
                    offset,
                    i,
                    completed_count + time - t,
                )
            end
        end
        completed_count + block_length < count || break
        for (n, time) in enumerate(times), lag in net.teacher_forcing:1, i in 1:output_count
            write_output!(worker, time + lag, lag, i, feedback[i, n])
        end
        net.teacher_forcing || trunk_forward!(net, activations, times, starts, true)
        t += block_length
    end
end

"The [`Forecast`](@ref) of every segment."
function generate(problem::Problem, block_size, ranks)
    (; system, segments) = problem
    counts = segments.last .- segments.scored .+ 1
    shape = (sizes(system).output_count, sum(counts))
    size(ranks) == shape && block_size > 0 ||
        throw(DimensionMismatch("a forecast needs ranks of size $shape, not $(size(ranks))"))
    quantiles = zeros(length(system.quantiles), shape...)
    forecast = Forecast(ranks, cumsum(counts) .- counts, quantiles, zeros(shape))
    reduce_batches(problem, collect(eachindex(counts)), Inf, :solve, 0, 0) do _, worker
        generate!(forecast, worker, block_size)
    end
    return forecast
end
