"The number of exponential moving averages. Each has a quarter of the previous time constant."
const TIME_SCALE_COUNT = 4

"Pseudo-count that shrinks each moving average towards that at the next longer time scale."
const SHRINKAGE_WEIGHT = 0.5

"""
A recurrent network that reads observations in order of decreasing distance from a segment's
start, and returns the mean and the log standard deviation of the state there.

At an observation, with `a = [h; y; observed; u; tanh(rate * gap)]` and `[g; c] = cell(a)`,

    h ← h + sigmoid(2g) (tanh(c) - h)

Over the `gap` to the next observation, an RNN holds `h`, and an ODE-RNN integrates
`dh/dt = rate * flow(h)` by Euler steps of at most `1 / rate`, independently of the solver.
`gap` is clamped to `span`.

`head` reads `[h; means; observed_fractions; u; age; condition]`. `means` are moving averages of
each channel, so that the cell need not learn averaging from a small data set. `age` is the time
since the record's start, and `condition` comes from the caller.
"""
struct Encoder{T}
    channel_count::Int
    unit_count::Int
    rate::Float64
    span::Float64
    cell::Block{T, Perceptron{T}}
    flow::Union{Nothing, Block{T, Perceptron{T}}}
    head::Block{T, Perceptron{T}}
end

function Encoder{T}(
    parameter_offset;
    channel_count,
    input_count,
    latent_count,
    unit_count,
    condition_size,
    has_flow,
    rate,
    span,
) where {T}
    cell = Block{T}(unit_count + 2channel_count + input_count + 1, 2unit_count, parameter_offset)
    parameter_offset += count_parameters(cell)
    flow = has_flow ?
        Block{T}(unit_count, unit_count, parameter_offset; widths = [unit_count]) :
        nothing
    parameter_offset += has_flow ? count_parameters(flow) : 0
    feature_count = unit_count +
        (TIME_SCALE_COUNT + 1) * channel_count +
        input_count +
        1 +
        condition_size
    head = Block{T}(feature_count, 2latent_count, parameter_offset; widths = [unit_count])
    return Encoder{T}(channel_count, unit_count, rate, span, cell, flow, head)
end

blocks(encoder::Encoder) = filter(!isnothing, (encoder.cell, encoder.flow, encoder.head))
count_parameters(encoder::Encoder) = sum(count_parameters, blocks(encoder))
get_parameter_blocks(encoder::Encoder) = get_parameter_blocks(Any[
    encoder.cell,
    encoder.flow,
    encoder.head,
])
load_parameters!(encoder::Encoder, p) = foreach(
    block -> load_parameters!(block, p),
    blocks(encoder),
)

"An observation at `node` (0 for none), the `gap` that follows it, and the length of the step."
struct EncoderStep
    node::Int
    gap::Float64
    length::Float64
end

"""
One pass of an encoder over a batch: each lane's `steps`, and a tape column for each step.
`sums` and `weights` accumulate the moving averages, indexed by channel, time scale and lane.
"""
mutable struct EncoderPass{V}
    const steps::Vector{Vector{EncoderStep}}
    const sums::Array{Float64, 3}
    const weights::Array{Float64, 3}
    const observed_fractions::Matrix{V}
    const h::Vector{V}
    const head::Matrix{V}
    cell::Matrix{V}
    flow::Matrix{V}
end

allocate_block_tape(block::Block, ::Type{V}, slots) where {V} = allocate_buffer(
    V,
    2block.value_row_count + 1,
    slots,
)

function EncoderPass{V}(encoder::Encoder) where {V}
    return EncoderPass{V}(
        [EncoderStep[] for _ in 1:lane_count(V)],
        zeros(encoder.channel_count, TIME_SCALE_COUNT, lane_count(V)),
        zeros(encoder.channel_count, TIME_SCALE_COUNT, lane_count(V)),
        zeros(V, encoder.channel_count, TIME_SCALE_COUNT),
        allocate_buffer(V, encoder.unit_count),
        allocate_block_tape(encoder.head, V, 1),
        zeros(V, 0, 0),
        zeros(V, 0, 0),
    )
end

count_steps(pass::EncoderPass) = maximum(length, pass.steps)

@inline function get_step(pass::EncoderPass, l, step)
    steps = @inbounds pass.steps[l]
    return step <= length(steps) ? @inbounds(steps[step]) : EncoderStep(0, 0.0, 0.0)
end

"Schedule lane `l` to read the observations among `nodes`, and to end at `target_time`."
function schedule_steps!(
    pass::EncoderPass,
    l,
    encoder::Encoder,
    grid::Grid,
    nodes::StepRange,
    target_time,
)
    (; sums, weights) = pass
    steps = empty!(pass.steps[l])
    function push_steps(node, time)
        gap = min(abs(time - grid.t[node]), encoder.span)
        count = encoder.flow === nothing ? 1 : Int(count_substeps(gap, 1 / encoder.rate))
        for i in 1:count
            push!(steps, EncoderStep(i == 1 ? node : 0, gap, gap / count))
        end
    end
    sums[:, :, l] .= 0
    weights[:, :, l] .= 0
    previous = 0
    @inbounds for k in nodes
        all(c -> isnan(grid.targets[c, k]), 1:encoder.channel_count) && continue
        previous > 0 && push_steps(previous, grid.t[k])
        previous, weight = k, exp(-abs(target_time - grid.t[k]) / encoder.span)
        for scale in 1:TIME_SCALE_COUNT
            for c in 1:encoder.channel_count
                y = grid.targets[c, k]
                sums[c, scale, l] += ifelse(isnan(y), 0.0, weight * y)
                weights[c, scale, l] += ifelse(isnan(y), 0.0, weight)
            end
            weight = abs2(abs2(weight))
        end
    end
    previous > 0 && push_steps(previous, target_time)
    return nothing
end

"Return, per lane, 1/2 if `step` has an observation (else 0), and the step length times `rate`."
@inline function get_step_factors(pass::EncoderPass{V}, encoder::Encoder, step) where {V}
    half_mask = gather(l -> get_step(pass, l, step).node > 0 ? 0.5 : 0.0, V)
    return half_mask, gather(l -> encoder.rate * get_step(pass, l, step).length, V)
end

"Write the cell's inputs at `step`, other than `h`, to the tape after `offset`."
@inline function write_observation!(tape::Matrix{V}, offset, pass, encoder, grid, step) where {V}
    (; channel_count, rate) = encoder
    nodes = ntuple(l -> max(get_step(pass, l, step).node, 1), Val(lane_count(V)))
    infinity = convert(V, Inf)
    @inbounds for c in 1:channel_count
        y = gather(l -> @inbounds(grid.targets[c, nodes[l]]), V)
        tape[offset + c] = ifless(y, infinity, y, zero(V))
        tape[offset + channel_count + c] = ifless(y, infinity, one(V), zero(V))
    end
    offset += 2channel_count
    @inbounds for c in axes(grid.inputs, 2)
        tape[offset += 1] = gather(l -> @inbounds(grid.inputs[1, c, nodes[l]]), V)
    end
    @inbounds tape[offset + 1] = tanh(gather(l -> rate * get_step(pass, l, step).gap, V))
end

"Run the recurrence over the scheduled steps, and store its final state in `pass.h`."
function run_recurrence!(pass::EncoderPass{V}, encoder::Encoder, grid) where {V}
    (; unit_count, cell, flow) = encoder
    h, count = fill!(pass.h, zero(V)), count_steps(pass)
    if size(pass.cell, 2) <= count
        pass.cell = allocate_block_tape(cell, V, count + count ÷ 2)
        flow === nothing || (pass.flow = allocate_block_tape(flow, V, size(pass.cell, 2)))
    end
    @inbounds for step in 1:count
        half_mask, step_length = get_step_factors(pass, encoder, step)
        tape = pass.cell
        (; a, f) = get_tape_offsets(cell, tape, step)
        copyto!(tape, a + 1, h)
        write_observation!(tape, a + unit_count, pass, encoder, grid, step)
        forward!(cell, tape, step)
        tanh!(tape, f, 2unit_count)
        for i in 1:unit_count
            h[i] = madd(
                madd(half_mask, tape[f + i], half_mask),
                tape[f + unit_count + i] - h[i],
                h[i],
            )
        end
        flow === nothing && continue
        tape = pass.flow
        (; a, f) = get_tape_offsets(flow, tape, step)
        copyto!(tape, a + 1, h)
        forward!(flow, tape, step)
        for i in 1:unit_count
            h[i] = madd(step_length, tape[f + i], h[i])
        end
    end
end

"Add to `g` the pullback through [`run_recurrence!`](@ref) of the cotangent that `pass.h` holds."
function recurrence_gradient!(g, pass::EncoderPass{V}, encoder::Encoder) where {V}
    (; unit_count, cell, flow) = encoder
    h̄ = pass.h
    @inbounds for last_step in count_steps(pass):(-2SWEEP_STEP_COUNT):1
        sweep = max(1, last_step - 2SWEEP_STEP_COUNT + 1):last_step
        for step in reverse(sweep)
            half_mask, step_length = get_step_factors(pass, encoder, step)
            if flow !== nothing
                tape = pass.flow
                (; ā, f̄) = get_tape_offsets(flow, tape, step)
                for i in 1:unit_count
                    tape[f̄ + i] = step_length * h̄[i]
                end
                pullback!(flow, tape, step, unit_count)
                for i in 1:unit_count
                    h̄[i] += tape[ā + i]
                end
            end
            tape = pass.cell
            (; a, f, ā, f̄) = get_tape_offsets(cell, tape, step)
            for i in 1:unit_count
                tape[f̄ + i] = half_mask * h̄[i] * (tape[f + unit_count + i] - tape[a + i])
                tape[f̄ + unit_count + i] = madd(half_mask, tape[f + i], half_mask) * h̄[i]
                h̄[i] -= tape[f̄ + unit_count + i]
            end
            tanh_pullback!(tape, f̄, f, 2unit_count)
            pullback!(cell, tape, step, unit_count)
            for i in 1:unit_count
                h̄[i] += tape[ā + i]
            end
        end
        gradient!(g, cell, pass.cell, sweep)
        flow === nothing || gradient!(g, flow, pass.flow, sweep)
    end
end

"Return the offset of `condition` in the head's inputs, and how many channel means it holds."
function get_condition_layout(encoder::Encoder, condition_size)
    return encoder.head.linear.input_count - condition_size,
        min(encoder.channel_count, condition_size ÷ 2)
end

"""
Run the encoder. Return a view of the means followed by the log standard deviations.

`condition` is empty, or another encoder's result. Its leading means are then subtracted from the
observations, so that an unobserved channel contributes zero. Each moving average enters as its
difference from that at the previous time scale.
"""
function infer!(pass::EncoderPass{V}, encoder::Encoder, batch::Batch{V}, condition) where {V}
    (; channel_count, unit_count, head) = encoder
    (; sums, weights, observed_fractions) = pass
    run_recurrence!(pass, encoder, batch.grid)
    tape = pass.head
    (; a, f) = get_tape_offsets(head, tape, 1)
    condition_offset, prior_mean_count = get_condition_layout(encoder, length(condition))
    copyto!(tape, a + 1, pass.h)
    for c in 1:channel_count
        mean = observed_fraction = zero(V)
        for scale in 1:TIME_SCALE_COUNT
            sum = gather(l -> sums[c, scale, l], V)
            weight = gather(l -> weights[c, scale, l], V)
            change = (sum - weight * mean) / (weight + SHRINKAGE_WEIGHT)
            mean += change
            observed_fraction += observed_fractions[c, scale] = weight *
                (1 - observed_fraction) /
                (weight + SHRINKAGE_WEIGHT)
            c <= prior_mean_count && (change -= observed_fractions[c, scale] * condition[c])
            tape[a + unit_count + (scale - 1) * channel_count + c] = change
        end
        tape[a + unit_count + TIME_SCALE_COUNT * channel_count + c] = observed_fractions[c, 1]
    end
    copyto!(
        tape,
        a + unit_count + (TIME_SCALE_COUNT + 1) * channel_count + 1,
        evaluate_input!(batch, zero(V)),
    )
    tape[a + condition_offset] = tanh(batch.start / encoder.span)
    copyto!(tape, a + condition_offset + 1, condition)
    forward!(head, tape, 1)
    return view(tape, f .+ (1:head.linear.row_count))
end

"The cotangent of the result of [`infer!`](@ref), for the caller to fill."
function get_output_cotangent(pass::EncoderPass, encoder::Encoder)
    (; f̄) = get_tape_offsets(encoder.head, pass.head, 1)
    return view(pass.head, f̄ .+ (1:encoder.head.linear.row_count))
end

"Pull the output cotangent back, adding to `g` and to `condition_cotangent`."
function infer_gradient!(g, condition_cotangent, pass::EncoderPass, encoder::Encoder)
    (; channel_count, unit_count, head) = encoder
    tape = pass.head
    (; ā) = get_tape_offsets(head, tape, 1)
    condition_offset, prior_mean_count = get_condition_layout(encoder, length(condition_cotangent))
    pullback!(head, tape, 1, head.linear.input_count)
    gradient!(g, head, tape, 1:1)
    for i in eachindex(condition_cotangent)
        condition_cotangent[i] += tape[ā + condition_offset + i]
    end
    for scale in 1:TIME_SCALE_COUNT, c in 1:prior_mean_count
        condition_cotangent[c] -= pass.observed_fractions[c, scale] *
            tape[ā + unit_count + (scale - 1) * channel_count + c]
    end
    copyto!(pass.h, 1, tape, ā + 1, unit_count)
    recurrence_gradient!(g, pass, encoder)
end
