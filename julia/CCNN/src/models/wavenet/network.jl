"""
One level of a [`WaveNet`](@ref). A disabled path has no filters. Later levels read this level's
output up to `lookback` samples back.
"""
struct Level{T}
    dilated::Convolution{T}
    residual::Convolution{T}
    skip::Convolution{T}
    lookback::Int
end

"""
A stack of dilated causal convolutions. From `h = input_layer(x)`, each level computes

    z = activation(dilated(h)),    s += skip(z),    h += residual(z)

and a dense head reads `s`. Without residual paths `h` starts as `x` and becomes `z`, and without
skip paths the head reads the last `h`.

`x[k]` holds `u[k]`, the outputs `y[k - 1]` (zero if unknown), and a flag for each that is known.
The head gives the `quantiles` of each output `y[k]`. A segment's context is the offset and then
the scale of each output.

If `teacher_forcing`, a segment reads its outputs throughout. Otherwise it reads only those before
its first scored node, and `x[k]` also holds `y[k]` and its flags, so that a dilation of one season
aligns with the same phase of earlier seasons.
"""
struct WaveNet{T} <: System{T}
    sizes::Sizes
    input_layer::Convolution{T}
    levels::Vector{Level{T}}
    head::Vector{Convolution{T}}
    gated::Bool
    residual::Bool
    skip::Bool
    quantiles::Vector{Float64}
    teacher_forcing::Bool
end

function WaveNet{T}(;
    output_count,
    input_count,
    filters,
    kernel_size,
    dilations,
    gated,
    residual,
    skip,
    head,
    quantiles,
    teacher_forcing,
) where {T}
    count = Ref(0)
    function add_layer(from, to; options...)
        layer = Convolution{T}(from, to, count[]; options...)
        count[] += count_parameters(layer)
        return layer
    end
    channel_count = input_count + (teacher_forcing ? 2 : 4) * output_count
    input_layer = add_layer(channel_count, residual * filters)
    levels = map(enumerate(dilations)) do (l, dilation)
        fan_in = l == 1 && !residual ? channel_count : filters
        Level(
            add_layer(fan_in, (1 + gated) * filters; kernel_size, dilation),
            add_layer(filters, (residual && (l < length(dilations) || !skip)) * filters),
            add_layer(filters, skip * filters),
            (kernel_size - 1) * sum(dilations[(l + 1):end]),
        )
    end
    widths = [filters; head; output_count * length(quantiles)]
    dense = [add_layer(widths[i - 1], widths[i]) for i in 2:length(widths)]
    dimensions = Sizes(;
        state_count = 2output_count,
        input_count,
        output_count,
        parameter_count = count[],
        tape_height = 1,
    )
    return WaveNet{T}(
        dimensions,
        input_layer,
        levels,
        dense,
        gated,
        residual,
        skip,
        quantiles,
        teacher_forcing,
    )
end

"The number of times of `x` that one output reads."
receptive_field(net::WaveNet) = 1 + net.levels[1].lookback + kernel_span(net.levels[1].dilated)

function get_layers(net::WaveNet)
    layers = [net.input_layer]
    foreach(level -> push!(layers, level.dilated, level.residual, level.skip), net.levels)
    return append!(layers, net.head)
end

get_parameter_blocks(net::WaveNet) = get_parameter_blocks(get_layers(net))
load_parameters!(net::WaveNet, p) = foreach(layer -> load_parameters!(layer, p), get_layers(net))

"""
The activations of a [`WaveNet`](@ref) at the times `1:capacity`, and their cotangents. Level `l`
reads `h[l]`. The head's own activations hold one chunk of times. Identical activations alias one
view, and all levels share the views of their cotangents.
"""
struct Activations{V}
    tape::Matrix{V}
    capacity::Int
    x::SignalView
    h::Vector{SignalView}
    a::Vector{SignalView}
    z::Vector{SignalView}
    head_input::SignalView
    dense::Vector{SignalView}
    h̄::SignalView
    ā::SignalView
    z̄::SignalView
    head_input_cotangent::SignalView
    dense_cotangents::Vector{SignalView}
end

function Activations{V}(net::WaveNet, capacity) where {V}
    used_row_count = Ref(1)
    function allocate_view(channel_count, times = capacity)
        signal_view = SignalView(used_row_count[], channel_count)
        used_row_count[] = time_offset(signal_view, times + 1)
        return signal_view
    end
    unit_count = net.head[1].taps[1].input_count
    x = allocate_view(net.input_layer.taps[1].input_count)
    z = [allocate_view(unit_count) for _ in net.levels]
    a = net.gated ? [allocate_view(2unit_count) for _ in z] : z
    h = net.residual ? [allocate_view(unit_count) for _ in 0:length(z)] : [x; z]
    head_input, h̄ = net.skip ? allocate_view(unit_count) : h[end], allocate_view(unit_count)
    z̄ = net.residual ? allocate_view(unit_count) : h̄
    head_input_cotangent = net.skip ? allocate_view(unit_count) : h̄
    ā = allocate_view(a[1].channel_count)
    dense, dense_cotangents = (
        [allocate_view(filter_count(layer), TIME_CHUNK_SIZE) for layer in net.head]
        for _ in 1:2
    )
    tape = allocate_buffer(V, used_row_count[], 1)
    tape[1] = one(V)
    return Activations(
        tape,
        capacity,
        x,
        h,
        a,
        z,
        head_input,
        dense,
        h̄,
        ā,
        z̄,
        head_input_cotangent,
        dense_cotangents,
    )
end

"Zero each lane of `x` before its time in `starts`: that is its causal padding."
function apply_causal_mask!(tape::Matrix{V}, x::SignalView, times, starts) where {V}
    start = gather(l -> starts[l], V)
    for t in first(times):min(last(times), maximum(starts) - 1), i in tape_indices(x, t:t)
        tape[i] = ifless(convert(V, t), start, zero(V), tape[i])
    end
end

"Extend `times` backwards by `lookback`, but not before the earliest of `starts`."
extend_times(times, lookback, starts) = max(first(times) - lookback, minimum(starts)):last(times)

"""
Compute `head_input` at `times`. With `cached`, the activations before `times` are already on the
tape. Otherwise each level also computes the earlier times that later levels read.
"""
function trunk_forward!(net::WaveNet, activations::Activations, times, starts, cached)
    (; tape, x, h, a, z, head_input) = activations
    extent = extend_times(times, receptive_field(net) - 1, starts)
    if net.residual
        span = cached ? times : extent
        forward!(net.input_layer, tape, h[1], x, span, extent, false)
        apply_causal_mask!(tape, h[1], span, starts)
    end
    for (l, level) in enumerate(net.levels)
        span = cached ? times : extend_times(times, level.lookback, starts)
        for chunk in split_chunks(span)
            forward!(level.dilated, tape, a[l], h[l], chunk, extent, false)
            net.gated ? gate!(tape, z[l], a[l], chunk) : rectify!(tape, z[l], chunk)
            filter_count(level.residual) > 0 || continue
            copy_times!(tape, h[l + 1], first(chunk), h[l], chunk)
            forward!(level.residual, tape, h[l + 1], z[l], chunk, chunk, true)
        end
        net.skip && forward!(level.skip, tape, head_input, z[l], times, times, l > 1)
        apply_causal_mask!(tape, h[l + 1], span, starts)
    end
end

"Add to `g` the pullback of `head_input_cotangent` through [`trunk_forward!`](@ref)."
function trunk_gradient!(g, net::WaveNet, activations::Activations, times, starts)
    (; tape, x, h, a, z, h̄, ā, z̄, head_input_cotangent) = activations
    net.skip && clear!(tape, h̄, times)
    for (l, level) in Iterators.reverse(enumerate(net.levels))
        span = extend_times(times, level.lookback, starts)
        extent = extend_times(span, kernel_span(level.dilated), starts)
        if net.residual
            gradient!(g, level.residual, tape, h̄, z[l], span, span)
            pullback!(level.residual, tape, z̄, h̄, span, span, false)
            clear!(tape, h̄, first(extent):(first(span) - 1))
        end
        if net.skip
            gradient!(g, level.skip, tape, head_input_cotangent, z[l], times, times)
            pullback!(level.skip, tape, z̄, head_input_cotangent, times, times, true)
        end
        for chunk in split_chunks(span)
            if net.gated
                gate_pullback!(tape, ā, z̄, a[l], chunk)
            else
                rectify_pullback!(tape, ā, z̄, z[l], chunk)
            end
            gradient!(g, level.dilated, tape, ā, h[l], chunk, extent)
        end
        l > 1 || net.residual || break
        pullback!(level.dilated, tape, h̄, ā, span, extent, net.residual)
        apply_causal_mask!(tape, h̄, extent, starts)
        l == 1 && gradient!(g, net.input_layer, tape, h̄, x, extent, extent)
    end
end

"A view of `x` whose time 1 is time `t`."
shift_view(x::SignalView, t) = SignalView(time_offset(x, t), x.channel_count)

"Run the head on a `chunk` of times, and return the view of the quantiles, starting at time 1."
function head_forward!(net::WaveNet, activations::Activations, chunk)
    (; tape, head_input, dense) = activations
    x, times = shift_view(head_input, first(chunk)), 1:length(chunk)
    for (layer, y) in zip(net.head, dense)
        forward!(layer, tape, y, x, times, times, false)
        y === dense[end] || rectify!(tape, y, times)
        x = y
    end
    return x
end

"""
Pull `dense_cotangents[end]` back through [`head_forward!`](@ref), to `head_input_cotangent` and
`g`.
"""
function head_gradient!(g, net::WaveNet, activations::Activations, chunk)
    (; tape, head_input, head_input_cotangent, dense, dense_cotangents) = activations
    times = 1:length(chunk)
    for (i, layer) in Iterators.reverse(enumerate(net.head))
        x = i == 1 ? shift_view(head_input, first(chunk)) : dense[i - 1]
        x̄ = i == 1 ? shift_view(head_input_cotangent, first(chunk)) : dense_cotangents[i - 1]
        gradient!(g, layer, tape, dense_cotangents[i], x, times, times)
        pullback!(layer, tape, x̄, dense_cotangents[i], times, times, false)
        i == 1 || rectify_pullback!(tape, x̄, x̄, x, times)
    end
end
