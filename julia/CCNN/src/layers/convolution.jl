# Convolutional layers. Their tape has one lane per series, and its first entry is 1, for biases.

"A signal on the tape. Its channels at time `t` follow `time_offset(signal_view, t)`."
struct SignalView
    offset::Int
    channel_count::Int
end

"The tape stride between times. It is odd, to avoid cache set conflicts."
time_stride(signal_view::SignalView) = signal_view.channel_count | 1
time_offset(signal_view::SignalView, t) = signal_view.offset + (t - 1) * time_stride(signal_view)
Panel(tape::Matrix, signal_view::SignalView, t) = Panel(
    tape,
    time_offset(signal_view, t),
    time_stride(signal_view),
)

"The tape's indices for `times`."
tape_indices(signal_view::SignalView, times) = (
    time_offset(signal_view, first(times)) + 1
):time_offset(signal_view, last(times) + 1)

"The number of times in one matrix product of the weight gradient."
const TIME_CHUNK_SIZE = 64

split_chunks(times) = (
    t:min(t + TIME_CHUNK_SIZE - 1, last(times))
    for t in first(times):TIME_CHUNK_SIZE:last(times)
)

"""
A dilated convolution, `y[t] = b + Σⱼ Wⱼ x[t + (j - 1) dilation - left_padding]`, where `x` is zero
outside its extent. The parameters are `b` and then each `Wⱼ`.

With `span = (kernel_size - 1) dilation`, `padding` is one of

| padding | `left_padding` | outputs for `n` inputs |
|:--|:--|:--|
| `:causal` | `span` | `n` |
| `:same` | `span ÷ 2` | `n` |
| `:valid` | 0 | `n - span` |
"""
struct Convolution{T}
    bias::Dense{T}
    taps::Vector{Dense{T}}
    dilation::Int
    padding::Symbol
    left_padding::Int
end

function Convolution{T}(
    input_count,
    filters,
    parameter_offset;
    kernel_size = 1,
    dilation = 1,
    padding = :causal,
) where {T}
    padding in (:causal, :same, :valid) ||
        throw(ArgumentError("padding must be :causal, :same or :valid, not :$padding"))
    span = (kernel_size - 1) * dilation
    left_padding = padding === :causal ? span : padding === :same ? span ÷ 2 : 0
    taps = map(1:kernel_size) do j
        Dense{T}(
            filters,
            input_count,
            false,
            parameter_offset + filters * (1 + (j - 1) * input_count),
            0,
            0,
        )
    end
    return Convolution(
        Dense{T}(filters, 0, true, parameter_offset, 0, 0),
        taps,
        dilation,
        padding,
        left_padding,
    )
end

filter_count(layer::Convolution) = layer.bias.row_count
kernel_span(layer::Convolution) = (length(layer.taps) - 1) * layer.dilation
tap_shift(layer::Convolution, j) = (j - 1) * layer.dilation - layer.left_padding
count_parameters(layer::Convolution) = count_parameters(layer.bias) +
    sum(count_parameters, layer.taps)

"The times of the outputs, for inputs at the times `extent`."
function output_times(layer::Convolution, extent)
    return first(extent):(last(extent) - (layer.padding === :valid) * kernel_span(layer))
end

function get_parameter_blocks(layer::Convolution)
    fan_in = length(layer.taps) * layer.taps[1].input_count
    return [(layer.bias.parameter_offset, 1 + fan_in, filter_count(layer))]
end

function load_parameters!(layer::Convolution, p)
    load_parameters!(layer.bias, p)
    foreach(tap -> load_parameters!(tap, p), layer.taps)
end

"Compute `y` at `times` from `x` at the times `extent`. `accumulate` adds to `y`."
function forward!(layer::Convolution, tape, y::SignalView, x::SignalView, times, extent, accumulate)
    row_count = filter_count(layer)
    for t in times
        multiply!(tape, time_offset(y, t), layer.bias.weights, row_count, 0, 1, accumulate)
        for (j, tap) in enumerate(layer.taps)
            s = t + tap_shift(layer, j)
            s in extent &&
                multiply!(
                    tape,
                    time_offset(y, t),
                    tap.weights,
                    row_count,
                    time_offset(x, s),
                    tap.input_count,
                    true,
                )
        end
    end
end

"Compute `x̄` over `extent` from the cotangents `ȳ` at `times`. `accumulate` adds to `x̄`."
function pullback!(
    layer::Convolution,
    tape,
    x̄::SignalView,
    ȳ::SignalView,
    times,
    extent,
    accumulate,
)
    for s in extent
        is_initialized = accumulate
        for (j, tap) in enumerate(layer.taps)
            t = s - tap_shift(layer, j)
            t in times || continue
            multiply!(
                tape,
                time_offset(x̄, s),
                tap.transposed,
                tap.input_count,
                time_offset(ȳ, t),
                tap.row_count,
                is_initialized,
            )
            is_initialized = true
        end
        is_initialized || clear!(tape, x̄, s:s)
    end
end

"Add the parameter gradient of the last pullback to `g`."
function gradient!(g::Panel, layer::Convolution, tape, ȳ::SignalView, x::SignalView, times, extent)
    row_count = filter_count(layer)
    gradient_panel(part) = Panel(g.data, g.offset + part.parameter_offset, row_count)
    for chunk in split_chunks(times)
        bias_input = Panel(tape, 0, 0)
        add_outer_product!(
            gradient_panel(layer.bias),
            Panel(tape, ȳ, first(chunk)),
            bias_input,
            row_count,
            1,
            length(chunk),
        )
        for (j, tap) in enumerate(layer.taps)
            valid_times = intersect(chunk, extent .- tap_shift(layer, j))
            δ = Panel(tape, ȳ, first(valid_times))
            a = Panel(tape, x, first(valid_times) + tap_shift(layer, j))
            isempty(valid_times) ||
                add_outer_product!(
                    gradient_panel(tap),
                    δ,
                    a,
                    row_count,
                    tap.input_count,
                    length(valid_times),
                )
        end
    end
end

function clear!(tape::Matrix{V}, x::SignalView, times) where {V}
    @inbounds for i in tape_indices(x, times)
        tape[i] = zero(V)
    end
end

"Copy `x` at `times` to `y`, starting at `target_time`."
function copy_times!(tape, y::SignalView, target_time, x::SignalView, times)
    copyto!(
        tape,
        time_offset(y, target_time) + 1,
        tape,
        time_offset(x, first(times)) + 1,
        length(tape_indices(x, times)),
    )
end

"`x = max(x, 0)`. NaN stays NaN."
function rectify!(tape::Matrix{V}, x::SignalView, times) where {V}
    @inbounds for i in tape_indices(x, times)
        tape[i] = lane_max(tape[i], zero(V))
    end
end

function rectify_pullback!(
    tape::Matrix{V},
    ā::SignalView,
    z̄::SignalView,
    z::SignalView,
    times,
) where {V}
    @inbounds for t in times, i in 1:z.channel_count
        value, δ = tape[time_offset(z, t) + i], tape[time_offset(z̄, t) + i]
        tape[time_offset(ā, t) + i] = ifless(zero(V), value, δ, zero(V))
    end
end

"`z = tanh(a₁) σ(a₂)` from the halves of `a`, which are replaced by those two factors."
function gate!(tape::Matrix{V}, z::SignalView, a::SignalView, times) where {V}
    half = convert(V, 0.5)
    @inbounds for t in times, i in 1:z.channel_count
        offset = time_offset(a, t) + i
        signal = tape[offset] = tanh(tape[offset])
        gate = tape[offset + z.channel_count] = madd(
            half,
            tanh(half * tape[offset + z.channel_count]),
            half,
        )
        tape[time_offset(z, t) + i] = signal * gate
    end
end

function gate_pullback!(tape, ā::SignalView, z̄::SignalView, a::SignalView, times)
    @inbounds for t in times, i in 1:z̄.channel_count
        signal, gate = tape[time_offset(a, t) + i], tape[time_offset(a, t) + i + z̄.channel_count]
        δ = tape[time_offset(z̄, t) + i] * gate
        tape[time_offset(ā, t) + i] = madd(-signal * signal, δ, δ)
        tape[time_offset(ā, t) + i + z̄.channel_count] = δ * signal * (1 - gate)
    end
end
