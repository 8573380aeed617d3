"""
WaveNet in continuous time. Level 0 is the memory of the signals `h₀`, and each further level is the
memory, over twice the window, of a gated convolution of the level below with a residual path:

    hₗ = hₗ₋₁ + tanh(F cₗ₋₁) * (1 + tanh(G cₗ₋₁)) / 2

`memories[c, l]` are those of level `l`, and `gates[l]` holds its `F` above its `G`. The stack
uses `2 * value_row_count` rows of the tape after `tape_offset`, and keeps `h` in the first of them.
"""
struct MemoryStack{T}
    memories::Matrix{Memory{T}}
    gates::Vector{Dense{T}}
    tape_offset::Int
    value_row_count::Int
end

"The levels above `base_memories`, with states after `offset` and weights after `parameter_offset`."
function MemoryStack{T}(
    base_memories::Vector{Memory{T}},
    level_count,
    offset,
    parameter_offset,
    tape_offset,
) where {T}
    channel_count = length(base_memories)
    order = isempty(base_memories) ? 0 : base_memories[1].order
    memories = Matrix{Memory{T}}(undef, channel_count, level_count - 1)
    gates, next_offset = Dense{T}[], channel_count
    for l in 1:(level_count - 1)
        for (c, base_memory) in enumerate(base_memories)
            memories[c, l] = Memory{T}(order, base_memory.inverse_window / 2^l, offset, 0)
            offset += order
        end
        output_offset = next_offset + 1 + pad_row_count(T, channel_count * order)
        push!(
            gates,
            Dense{T}(
                2channel_count,
                channel_count * order,
                true,
                parameter_offset,
                next_offset + 1,
                output_offset,
            ),
        )
        parameter_offset = parameter_offset + count_parameters(gates[end])
        next_offset = output_offset + pad_row_count(T, 2channel_count)
    end
    return MemoryStack{T}(memories, gates, tape_offset, isempty(gates) ? 0 : next_offset)
end

count_parameters(stack::MemoryStack) = sum(count_parameters, stack.gates; init = 0)

"The state offset of the memories that level `l` reads."
lower_level_offset(stack::MemoryStack, base_memories, l) = l == 1 ?
    base_memories[1].offset :
    stack.memories[1, l - 1].offset

function transport!(dx, stack::MemoryStack, base_memories, x, u, tape, slot)
    offset, channel_count = (slot - 1) * size(tape, 1) + stack.tape_offset, length(base_memories)
    @inbounds for c in 1:channel_count
        tape[offset + c] = get_signal(base_memories[c], x, u)
    end
    @inbounds for (l, gate) in enumerate(stack.gates)
        for i in 1:gate.input_count
            tape[offset + gate.input_offset + i] = x[
                lower_level_offset(stack, base_memories, l) + i,
            ]
        end
        forward!(gate, tape, offset, false)
        tanh!(tape, offset + gate.output_offset, gate.row_count)
        for c in 1:channel_count
            filter_value = tape[offset + gate.output_offset + c]
            gate_value = tape[offset + gate.output_offset + channel_count + c]
            tape[offset + c] += filter_value * (1 + gate_value) / 2
            advect!(dx, stack.memories[c, l], x, tape[offset + c])
        end
    end
end

function transport_pullback!(
    x̄,
    stack::MemoryStack,
    base_memories,
    λ,
    tape::Matrix{V},
    slot,
) where {V}
    offset, channel_count = (slot - 1) * size(tape, 1) + stack.tape_offset, length(base_memories)
    cotangent_offset = offset + stack.value_row_count
    @inbounds for c in 1:channel_count
        tape[cotangent_offset + c] = zero(V)
    end
    @inbounds for l in length(stack.gates):-1:1
        gate = stack.gates[l]
        for c in 1:channel_count
            h̄ = tape[cotangent_offset + c] += advect_pullback!(x̄, stack.memories[c, l], λ)
            filter_value = tape[offset + gate.output_offset + c]
            gate_value = tape[offset + gate.output_offset + channel_count + c]
            tape[cotangent_offset + gate.output_offset + c] = h̄ * (1 + gate_value) / 2
            tape[cotangent_offset + gate.output_offset + channel_count + c] = h̄ * filter_value / 2
        end
        tanh_pullback!(
            tape,
            cotangent_offset + gate.output_offset,
            offset + gate.output_offset,
            gate.row_count,
        )
        pullback!(gate, tape, cotangent_offset, gate.input_count, false)
        for i in 1:gate.input_count
            x̄[lower_level_offset(stack, base_memories, l) + i] += tape[
                cotangent_offset + gate.input_offset + i,
            ]
        end
    end
    @inbounds for (c, memory) in enumerate(base_memories)
        memory.source <= length(x̄) && (x̄[memory.source] += tape[cotangent_offset + c])
    end
end

function gradient!(g::Panel, stack::MemoryStack, tape, slots)
    offset = (first(slots) - 1) * size(tape, 1) + stack.tape_offset
    for gate in stack.gates
        gradient!(g, gate, tape, offset, offset + stack.value_row_count, length(slots))
    end
end
