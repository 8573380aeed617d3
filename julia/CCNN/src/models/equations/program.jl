# A user's formulas arrive as a list of instructions, which precompiled code runs forwards for
# values and backwards for pullbacks. Nothing is parsed, evaluated or compiled for them.

"""
One operation, whose results go to consecutive registers from `destination`. `a` and `b` cache its
first and last operand. `index` is that of a parameter, a block or a memory.
"""
struct Instruction{T}
    code::Int
    destination::Int
    a::Int
    b::Int
    index::Int
    operands::Vector{Int}
    numbers::Vector{T}
end

"""
Registers are the first rows of a tape column, and begin with the program's arguments. The blocks'
rows follow. The cotangent of each row is `value_row_count` rows further down.
"""
struct Program{T}
    instructions::Vector{Instruction{T}}
    parameter_instructions::Vector{Instruction{T}}
    results::Vector{Int}
    blocks::Vector{Block{T, Perceptron{T}}}
    memories::Vector{Memory{T}}
    register_count::Int
    value_row_count::Int
end

"""
Return the layers of a perceptron that starts at row `offset` of a tape column, and its end row.
It has no linear path, so the linear part of its [`Block`](@ref) is only the output bias.
"""
function place_layers(
    ::Type{T},
    input_count,
    output_count,
    widths,
    parameter_offset,
    offset,
) where {T}
    block = Block{T}(input_count, output_count, parameter_offset; widths)
    skipped_count = isempty(widths) ? 0 : input_count
    relocate(layer, removed_count, parameter_shift) = Dense{T}(
        layer.row_count,
        layer.input_count - removed_count,
        layer.bias,
        layer.parameter_offset - parameter_shift,
        layer.input_offset + offset,
        layer.output_offset + offset,
    )
    layers = Dense{T}[
        relocate(layer, 0, skipped_count * output_count)
        for layer in block.network.layers
    ]
    return relocate(block.linear, skipped_count, 0),
        Perceptron(layers),
        offset + block.value_row_count
end

check_program(condition) = condition || throw(ArgumentError("the equations' program is malformed"))

function operand_count(code, operands, numbers)
    code in (op"constant", op"parameter") && return 0
    code in (op"add", op"subtract", op"multiply", op"divide", op"power", op"arctan2") && return 2
    code == op"transport" && return 2
    code == op"select" && return 4
    code == op"sum" && return length(numbers)
    return code == op"network" ? length(operands) : 1
end

"Check and assemble `steps`, each a name, its operands and its numbers."
function Program{T}(steps, results, argument_count, parameter_count) where {T}
    instructions, memories, register_count = Instruction{T}[], Memory{T}[], argument_count
    networks = Instruction{T}[]
    for (name, operands, numbers) in steps
        code = something(findfirst(==(name), PRIMITIVES), 0)
        check_program(code > 0 && length(operands) == operand_count(code, operands, numbers))
        check_program(
            all(in(1:register_count), operands) && (code != op"constant" || length(numbers) == 1),
        )
        index, result_count = 0, 1
        if code == op"parameter" || code == op"lookup"
            index, table_size = Int(numbers[1]) + 1, code == op"lookup" ? Int(numbers[2]) : 1
            check_program(1 <= index <= index + table_size - 1 <= parameter_count)
        elseif code == op"network"
            index, result_count = length(networks) + 1, Int(numbers[2])
            check_program(numbers[1] >= 0 && all(>=(1), numbers[2:end]))
        elseif code == op"transport"
            offset, result_count = Int(numbers[1]), Int(numbers[2])
            check_program(0 <= offset < offset + result_count <= argument_count)
            index = length(push!(memories, Memory{T}(result_count, 1, offset, operands[1])))
        end
        a, b = isempty(operands) ? (0, 0) : (operands[1], operands[end])
        push!(
            instructions,
            Instruction{T}(code, register_count + 1, a, b, index, operands, numbers),
        )
        code == op"network" && push!(networks, instructions[end])
        register_count += result_count
    end
    check_program(all(in(1:register_count), results))
    value_row_count, parts = register_count, Tuple{Dense{T}, Perceptron{T}}[]
    for (; operands, numbers) in networks
        parameter_offset = Int(numbers[1])
        output_count = Int(numbers[2])
        widths = Int.(numbers[3:end])
        linear, net, value_row_count = place_layers(
            T,
            length(operands),
            output_count,
            widths,
            parameter_offset,
            value_row_count,
        )
        check_program(
            parameter_offset + count_parameters(linear) + count_parameters(net) <= parameter_count,
        )
        push!(parts, (linear, net))
    end
    blocks = Block{T, Perceptron{T}}[Block(linear, net, value_row_count) for (linear, net) in parts]
    parameter_instructions = filter(
        instruction -> instruction.code in (op"parameter", op"lookup"),
        instructions,
    )
    return Program{T}(
        instructions,
        parameter_instructions,
        results,
        blocks,
        memories,
        register_count,
        value_row_count,
    )
end

tape_height(program::Program) = 2program.value_row_count + 1
load_parameters!(program::Program, p) = foreach(block -> load_parameters!(block, p), program.blocks)

"Return the parameter index that a lookup reads at table index `i`, clamped to the table."
@inline function get_lookup_index(instruction::Instruction, i)
    last = unsafe_trunc(Int, @inbounds instruction.numbers[2]) - 1
    return instruction.index + (i >= last ? last : i >= 0 ? floor(Int, i) : 0)
end

"The registers of `slot` after the first `skipped_count`."
@inline get_registers(program::Program, tape, slot, skipped_count = 0) = @inbounds view(
    tape,
    (skipped_count + 1):(program.register_count),
    slot,
)

@inline get_cotangents(program::Program, tape, slot, skipped_count = 0) = @inbounds view(
    tape,
    (program.value_row_count + skipped_count + 1):(
            program.value_row_count + program.register_count
        ),
    slot,
)

"Run the program on the arguments in `slot`, with the parameters `p`, and copy out its results."
function forward!(out, program::Program, p, tape::Matrix{V}, slot) where {V}
    run!(program, p, tape, slot)
    for (i, register) in enumerate(program.results)
        @inbounds out[i] = tape[register, slot]
    end
end

function run!(program::Program, p, tape::Matrix{V}, slot) where {V}
    r = get_registers(program, tape, slot)
    @inbounds for instruction in program.instructions
        (; code, destination, a, b, index, operands, numbers) = instruction
        if code == op"multiply"
            r[destination] = r[a] * r[b]
        elseif code == op"add"
            r[destination] = r[a] + r[b]
        elseif code == op"subtract"
            r[destination] = r[a] - r[b]
        elseif code == op"constant"
            r[destination] = convert(V, numbers[1])
        elseif code == op"parameter"
            r[destination] = convert(V, p[index])
        elseif code == op"divide"
            r[destination] = r[a] / r[b]
        elseif code == op"select"
            r[destination] = ifless(r[a], r[operands[2]], r[operands[3]], r[b])
        elseif code == op"sum"
            sum = zero(V)
            for (i, operand) in enumerate(operands)
                sum = madd(numbers[i], r[operand], sum)
            end
            r[destination] = sum
        elseif code == op"lookup"
            table_index = r[a]
            r[destination] = gather(l -> p[get_lookup_index(instruction, lane(table_index, l))], V)
        elseif code == op"network"
            block = program.blocks[index]
            offsets = get_tape_offsets(block, tape, slot)
            for (i, operand) in enumerate(operands)
                tape[offsets.a + i] = r[operand]
            end
            forward!(block, tape, slot)
            for i in 1:block.linear.row_count
                r[destination + i - 1] = tape[offsets.f + i]
            end
        elseif code == op"transport"
            memory = program.memories[index]
            advect!(
                get_registers(program, tape, slot, destination - 1 - memory.offset),
                memory,
                r,
                r[a],
            )
            rate = r[b]
            for i in destination:(destination + memory.order - 1)
                r[i] *= rate
            end
        else
            r[destination] = evaluate_elementary(code, r[a], r[b], r[a])
        end
    end
end

"Pull `λ` back from the results. Return the registers' cotangents, the arguments' first."
function pullback!(program::Program, λ, tape::Matrix{V}, slot) where {V}
    r̄ = fill!(get_cotangents(program, tape, slot), zero(V))
    for (i, register) in enumerate(program.results)
        @inbounds r̄[register] += λ[i]
    end
    run_reverse!(program, tape, slot)
    return r̄
end

function run_reverse!(program::Program, tape::Matrix{V}, slot) where {V}
    r, r̄ = get_registers(program, tape, slot), get_cotangents(program, tape, slot)
    @inbounds for k in length(program.instructions):-1:1
        (; code, destination, a, b, index, operands, numbers) = program.instructions[k]
        δ = r̄[destination]
        if code <= op"lookup"
            continue
        elseif code == op"multiply"
            r̄[a] += δ * finite_or_zero(r[b])
            r̄[b] += δ * finite_or_zero(r[a])
        elseif code == op"add"
            r̄[a] += δ
            r̄[b] += δ
        elseif code == op"subtract"
            r̄[a] += δ
            r̄[b] -= δ
        elseif code == op"divide"
            r̄[a] += δ * finite_or_zero(1 / r[b])
            r̄[b] -= δ * finite_or_zero(r[destination] / r[b])
        elseif code == op"select"
            r̄[operands[3]] += ifless(r[a], r[operands[2]], δ, zero(V))
            r̄[b] += ifless(r[a], r[operands[2]], zero(V), δ)
        elseif code == op"sum"
            for (i, operand) in enumerate(operands)
                r̄[operand] = madd(numbers[i], δ, r̄[operand])
            end
        elseif code == op"network"
            block = program.blocks[index]
            (; ā, f̄) = get_tape_offsets(block, tape, slot)
            for i in 1:block.linear.row_count
                tape[f̄ + i] = r̄[destination + i - 1]
            end
            for i in eachindex(operands)
                tape[ā + i] = zero(V)
            end
            pullback!(block, tape, slot, length(operands))
            for (i, operand) in enumerate(operands)
                r̄[operand] += tape[ā + i]
            end
        elseif code == op"transport"
            memory = program.memories[index]
            rate, sum = r[b], zero(V)
            for i in destination:(destination + memory.order - 1)
                sum = madd(r̄[i], r[i], sum)
                r̄[i] *= rate
            end
            r̄[b] += sum / rate
            s̄ = advect_pullback!(
                r̄,
                memory,
                get_cotangents(program, tape, slot, destination - 1 - memory.offset),
            )
            r̄[a] += s̄
        else
            r̄[a] += δ * finite_or_zero(derivative_by_first(code, r[a], r[b], r[destination]))
            length(operands) == 2 &&
                (
                    r̄[b] += δ *
                        finite_or_zero(derivative_by_second(code, r[a], r[b], r[destination]))
                )
        end
    end
end

"Add the parameter gradient of the pullbacks in `slots` to `g`."
function gradient!(g::Panel, program::Program, tape::Matrix{V}, slots) where {V}
    @inbounds for instruction in program.parameter_instructions, slot in slots
        δ = tape[program.value_row_count + instruction.destination, slot]
        if instruction.code == op"parameter"
            add!(g.data, g.offset + instruction.index, δ)
        else
            for l in 1:lane_count(V)
                masked = gather(m -> m == l ? lane(δ, l) : zero(lane(δ, l)), V)
                add!(
                    g.data,
                    g.offset + get_lookup_index(instruction, lane(tape[instruction.a, slot], l)),
                    masked,
                )
            end
        end
    end
    for block in program.blocks
        gradient!(g, block, tape, slots)
    end
end
