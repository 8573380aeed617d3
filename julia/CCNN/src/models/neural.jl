"""
The Continuous CNN and, without memories, the neural ODE.

The state is `x = [z; c]`: `z` holds the outputs and then the hidden states, and `c` the
memories, level by level, of the outputs and then of the inputs. With `a = [x; u]`,

    dz/dt = rate * (linear(a) + network(a))

Kernels that change with time add `Pₖ(2t / duration - 1) * c` to `a`, for `k` up to `degree`.
With a `readout`, the outputs are those in `z` plus `readout(z)`. With `feedthrough` it reads
`[z; u]`, and only its linear part reads `u`.

A context is the outputs at a segment's start, then the measured memory of every output and
input, level by level, and with `feedthrough` the inputs. `z` starts from those outputs plus
`encoder(context)`, and `c` from that memory.

The parameters are those of the field, the encoder, the stack and the readout, and then, if
windows are learned, the logarithm of each memory channel's window over `window`.
"""
struct NeuralSystem{T, N} <: System{T}
    sizes::Sizes
    rate::T
    window::T
    field::Block{T, N}
    encoder::Block{T, Perceptron{T}}
    readout::Union{Nothing, Block{T, Perceptron{T}}}
    memories::Vector{Memory{T}}
    stack::MemoryStack{T}
    memory_context_indices::Vector{Int}
    degree::Int
    duration::T
    learned_window_count::Int
    scratch_offset::Int
end

function NeuralSystem{T}(;
    output_count,
    input_count,
    hidden_count,
    widths,
    order,
    window,
    rate,
    output_memory,
    input_memory,
    level_count = 1,
    degree = 0,
    duration = 1.0,
    learn_window = false,
    readout_width = 0,
    feedthrough = false,
    field = Block{T},
) where {T}
    learned_count, signal_count = output_count + hidden_count, output_count + input_count
    memory_channels = [
        1:(output_count * output_memory)
        output_count .+ (1:(input_count * input_memory))
    ]
    memory_state_count = order * length(memory_channels) * level_count
    state_count = learned_count + memory_state_count
    context_size = output_count + order * signal_count * level_count + feedthrough * input_count
    memories = Memory{T}[
        Memory{T}(
            order,
            1 / window,
            learned_count + (m - 1) * order,
            c <= output_count ? c : state_count + c - output_count,
        )
        for (m, c) in enumerate(memory_channels)
    ]
    memory_context_indices = Int[
        output_count + ((l - 1) * signal_count + c - 1) * order + i
        for l in 1:level_count
        for c in memory_channels
        for i in 1:order
    ]
    f = field(state_count + input_count + degree * memory_state_count, learned_count, 0; widths)
    encoder = Block{T}(context_size, learned_count, count_parameters(f))
    count = count_parameters(f) + count_parameters(encoder)
    stack = MemoryStack{T}(
        memories,
        isempty(memory_channels) ? 1 : level_count,
        learned_count + memory_state_count ÷ level_count,
        count,
        2f.value_row_count,
    )
    count += count_parameters(stack)
    readout = readout_width > 0 || feedthrough ?
        Block{T}(
            learned_count + feedthrough * input_count,
            output_count,
            count;
            widths = fill(readout_width, Int(readout_width > 0)),
            fan_in = learned_count,
        ) :
        nothing
    learned_window_count = learn_window * length(memory_channels)
    # Scratch rows follow those of the field and the stack: the Pₖ, ċ and the windows' cotangents.
    scratch_offset = 2f.value_row_count + 2stack.value_row_count
    dimensions = Sizes(;
        state_count,
        sensitive_count = level_count > 1 || learn_window ?
            state_count :
            learned_count + order * output_count * output_memory,
        input_count,
        output_count,
        context_size,
        parameter_count = count +
            (readout === nothing ? 0 : count_parameters(readout)) +
            learned_window_count,
        tape_height = max(
            scratch_offset + degree + learn_window * memory_state_count + learned_window_count,
            2encoder.value_row_count,
            2something(readout, encoder).value_row_count,
        ) |
            1,
    )
    parts = (f, encoder, readout, memories, stack, memory_context_indices)
    return NeuralSystem{T, typeof(f.network)}(
        dimensions,
        rate,
        window,
        parts...,
        degree,
        duration,
        learned_window_count,
        scratch_offset,
    )
end

learned_state_count(system::NeuralSystem) = system.field.linear.row_count
is_smooth(system::NeuralSystem) = system.sizes.input_count == 0

function get_parameter_blocks(system::NeuralSystem)
    (; field, encoder, stack, readout, learned_window_count) = system
    log_windows = (system.sizes.parameter_count - learned_window_count, learned_window_count, 1)
    return push!(get_parameter_blocks(Any[field, encoder, stack.gates, readout]), log_windows)
end

function load_parameters!(system::NeuralSystem, p)
    load_parameters!(system.field, p)
    load_parameters!(system.encoder, p)
    foreach(gate -> load_parameters!(gate, p), system.stack.gates)
    system.readout === nothing || load_parameters!(system.readout, p)
    for c in 1:system.learned_window_count
        inverse_window = exp(-p[end - system.learned_window_count + c]) / system.window
        system.memories[c].inverse_window = inverse_window
        for l in axes(system.stack.memories, 2)
            system.stack.memories[c, l].inverse_window = inverse_window / 2^l
        end
    end
end

function initial_state!(x, system::NeuralSystem, context, tape)
    (; a, f) = get_tape_offsets(system.encoder, tape, 1)
    copyto!(tape, a + 1, context)
    forward!(system.encoder, tape, 1)
    for i in 1:learned_state_count(system)
        x[i] = i <= system.sizes.output_count ? tape[f + i] + context[i] : tape[f + i]
    end
    for (i, j) in enumerate(system.memory_context_indices)
        x[learned_state_count(system) + i] = context[j]
    end
end

function initial_state_gradient!(g, system::NeuralSystem, context, x̄, tape)
    (; a, f̄) = get_tape_offsets(system.encoder, tape, 1)
    copyto!(tape, a + 1, context)
    copyto!(tape, f̄ + 1, x̄, 1, learned_state_count(system))
    forward!(system.encoder, tape, 1)
    pullback!(system.encoder, tape, 1, 0)
    gradient!(g, system.encoder, tape, 1:1)
end

function rhs!(dx, system::NeuralSystem, x, u, t, tape, slot)
    (; offset, a, f) = get_tape_offsets(system.field, tape, slot)
    copy_short!(tape, a, x, 0, length(x))
    copy_short!(tape, a + length(x), u, 0, length(u))
    system.degree > 0 && modulate!(system, t, tape, slot)
    forward!(system.field, tape, slot)
    for memory in system.memories
        transport!(dx, memory, x, u)
    end
    @inbounds for i in 1:learned_state_count(system)
        dx[i] = system.rate * tape[f + i]
    end
    system.stack.value_row_count > 0 &&
        transport!(dx, system.stack, system.memories, x, u, tape, slot)
    if system.learned_window_count > 0
        copy_short!(
            tape,
            offset + system.scratch_offset + system.degree,
            dx,
            learned_state_count(system),
            length(system.memory_context_indices),
        )
    end
    return nothing
end

function rhs_pullback!(x̄, system::NeuralSystem, λ, tape, slot)
    (; ā, f̄) = get_tape_offsets(system.field, tape, slot)
    @inbounds for i in 1:learned_state_count(system)
        tape[f̄ + i] = system.rate * λ[i]
    end
    pullback!(
        system.field,
        tape,
        slot,
        system.degree > 0 ? system.field.linear.input_count : length(x̄),
    )
    system.degree > 0 && modulate_pullback!(system, tape, slot)
    copy_short!(x̄, 0, tape, ā, length(x̄))
    for memory in system.memories
        transport_pullback!(x̄, memory, λ)
    end
    system.stack.value_row_count > 0 &&
        transport_pullback!(x̄, system.stack, system.memories, λ, tape, slot)
    system.learned_window_count > 0 && window_pullback!(system, λ, tape, slot)
    return nothing
end

function rhs_gradient!(g, system::NeuralSystem, tape, slots)
    gradient!(g, system.field, tape, slots)
    gradient!(g, system.stack, tape, slots)
    for c in 1:system.learned_window_count, slot in slots
        cotangent = tape[
            system.scratch_offset + system.degree + length(system.memory_context_indices) + c,
            slot,
        ]
        add!(
            g.data,
            g.offset + system.sizes.parameter_count - system.learned_window_count + c,
            cotangent,
        )
    end
end

"Append `Pₖ(time) * c` to the field's inputs, with the `Pₖ` from Bonnet's recursion."
function modulate!(system::NeuralSystem{T}, t::V, tape, slot) where {T, V}
    (; offset, a) = get_tape_offsets(system.field, tape, slot)
    (; state_count, input_count) = system.sizes
    memory_state_count, time = length(system.memory_context_indices), t * (2 / system.duration) - 1
    previous, P = one(V), time
    @inbounds for k in 1:system.degree
        tape[offset + system.scratch_offset + k] = P
        for i in 1:memory_state_count
            tape[a + state_count + input_count + (k - 1) * memory_state_count + i] = P *
                tape[a + learned_state_count(system) + i]
        end
        previous, P = P, (T(2k + 1) * time * P - T(k) * previous) / T(k + 1)
    end
end

function modulate_pullback!(system::NeuralSystem, tape, slot)
    (; offset, ā) = get_tape_offsets(system.field, tape, slot)
    (; state_count, input_count) = system.sizes
    memory_state_count = length(system.memory_context_indices)
    @inbounds for k in 1:system.degree, i in 1:memory_state_count
        tape[ā + learned_state_count(system) + i] += tape[offset + system.scratch_offset + k] *
            tape[ā + state_count + input_count + (k - 1) * memory_state_count + i]
    end
end

"Store `-λ ⋅ ċ` for each channel, which is the cotangent of its window's logarithm."
function window_pullback!(system::NeuralSystem, λ, tape::Matrix{V}, slot) where {V}
    derivative_offset = (slot - 1) * size(tape, 1) + system.scratch_offset + system.degree
    memory_state_count, order = length(system.memory_context_indices), system.memories[1].order
    @inbounds for c in 1:system.learned_window_count
        sum = zero(V)
        for first in ((c - 1) * order):(system.learned_window_count * order):(
                memory_state_count - 1
            ), i in 1:order
            sum -= λ[learned_state_count(system) + first + i] * tape[derivative_offset + first + i]
        end
        tape[derivative_offset + memory_state_count + c] = sum
    end
end

feedthrough_count(system::NeuralSystem, readout) = readout.linear.input_count -
    learned_state_count(system)

function observe!(y, system::NeuralSystem, x, u, _, tape)
    copy_short!(y, 0, x, 0, length(y))
    (readout = system.readout) === nothing && return nothing
    (; a, f) = get_tape_offsets(readout, tape, 1)
    copy_short!(tape, a, x, 0, learned_state_count(system))
    copy_short!(tape, a + learned_state_count(system), u, 0, feedthrough_count(system, readout))
    forward!(readout, tape, 1)
    @inbounds for i in eachindex(y)
        y[i] += tape[f + i]
    end
end

function observe_pullback!(x̄, g, system::NeuralSystem, ȳ, tape)
    @inbounds for i in eachindex(ȳ)
        x̄[i] += ȳ[i]
    end
    (readout = system.readout) === nothing && return nothing
    (; ā, f̄) = get_tape_offsets(readout, tape, 1)
    copy_short!(tape, f̄, ȳ, 0, length(ȳ))
    pullback!(readout, tape, 1, readout.linear.input_count)
    gradient!(g, readout, tape, 1:1)
    @inbounds for i in 1:learned_state_count(system)
        x̄[i] += tape[ā + i]
    end
    state_count = system.sizes.state_count
    for i in 1:min(feedthrough_count(system, readout), length(x̄) - state_count)
        x̄[state_count + i] += tape[ā + learned_state_count(system) + i]
    end
end
