# A layer uses one column of a tape: values in its upper half, and their cotangents at the same
# offsets in its lower half. A pullback stores its cotangents there, so that the weight gradient
# over many columns is one matrix product.

"""
A column-major weight matrix at `parameter_offset` in the parameters. It reads the tape after
`input_offset` and writes after `output_offset`. A bias is a first column that multiplies a 1.
"""
struct Dense{T}
    row_count::Int
    input_count::Int
    bias::Bool
    parameter_offset::Int
    input_offset::Int
    output_offset::Int
    weights::Matrix{T}
    transposed::Matrix{T}
end

function Dense{T}(
    row_count,
    input_count,
    bias,
    parameter_offset,
    input_offset,
    output_offset,
) where {T}
    weights = allocate_buffer(T, pad_row_count(T, row_count), input_count + bias)
    transposed = allocate_buffer(T, pad_row_count(T, input_count), row_count)
    return Dense{T}(
        row_count,
        input_count,
        bias,
        parameter_offset,
        input_offset,
        output_offset,
        weights,
        transposed,
    )
end

count_parameters(layer::Dense) = layer.row_count * (layer.input_count + layer.bias)

"A weight matrix in the parameter vector, as `(offset, input_count + bias, output_count)`."
const ParameterBlock = NTuple{3, Int}

function get_parameter_blocks(layer::Dense)
    return [(layer.parameter_offset, layer.input_count + layer.bias, layer.row_count)]
end
get_parameter_blocks(::Nothing) = ParameterBlock[]
function get_parameter_blocks(parts::Vector)
    return foldl(
        (blocks, part) -> append!(blocks, get_parameter_blocks(part)),
        parts;
        init = ParameterBlock[],
    )
end

function load_parameters!(layer::Dense, p)
    for j in 1:(layer.input_count + layer.bias), i in 1:layer.row_count
        w = p[layer.parameter_offset + i + (j - 1) * layer.row_count]
        layer.weights[i, j] = w
        j > layer.bias && (layer.transposed[j - layer.bias, i] = w)
    end
end

@inline function forward!(layer::Dense, tape::Matrix{V}, offset, accumulate) where {V}
    (; row_count, input_count, bias, input_offset, output_offset, weights) = layer
    bias && @inbounds tape[offset + input_offset] = one(V)
    multiply!(
        tape,
        offset + output_offset,
        weights,
        row_count,
        offset + input_offset - bias,
        input_count + bias,
        accumulate,
    )
end

"Pull the cotangents at `cotangent_offset` back to the first `pullback_count` inputs."
@inline function pullback!(layer::Dense, tape, cotangent_offset, pullback_count, accumulate)
    (; row_count, input_count, input_offset, output_offset, transposed) = layer
    multiply!(
        tape,
        cotangent_offset + input_offset,
        transposed,
        min(pullback_count, input_count),
        cotangent_offset + output_offset,
        row_count,
        accumulate,
    )
end

function gradient!(g::Panel, layer::Dense, tape, offset, cotangent_offset, count)
    (; row_count, input_count, bias, parameter_offset, input_offset, output_offset) = layer
    δ, a = Panel(tape, cotangent_offset + output_offset), Panel(tape, offset + input_offset - bias)
    add_outer_product!(
        Panel(g.data, g.offset + parameter_offset, row_count),
        δ,
        a,
        row_count,
        input_count + bias,
        count,
    )
end

"""
The nonlinear part of a [`Block`](@ref), whose result is added to that of the linear part. It
implements `count_parameters`, `get_parameter_blocks`, `load_parameters!`, `forward!`,
`pullback!` and `gradient!`.
"""
abstract type AbstractNetwork end

"Layers of `tanh` units and a last linear layer. With no layers it is zero."
struct Perceptron{T} <: AbstractNetwork
    layers::Vector{Dense{T}}
end

count_parameters(net::Perceptron) = sum(count_parameters, net.layers; init = 0)
get_parameter_blocks(net::Perceptron) = get_parameter_blocks(net.layers)
load_parameters!(net::Perceptron, p) = foreach(layer -> load_parameters!(layer, p), net.layers)

@inline function forward!(net::Perceptron, tape, offset)
    for (l, layer) in enumerate(net.layers)
        is_last = l == length(net.layers)
        forward!(layer, tape, offset, is_last)
        is_last || tanh!(tape, offset + layer.output_offset, layer.row_count)
    end
end

@inline function pullback!(net::Perceptron, tape, offset, cotangent_offset, pullback_count)
    @inbounds for l in length(net.layers):-1:1
        layer = net.layers[l]
        pullback!(
            layer,
            tape,
            cotangent_offset,
            l == 1 ? min(pullback_count, layer.input_count) : layer.input_count,
            l == 1,
        )
        l == 1 ||
            tanh_pullback!(
                tape,
                cotangent_offset + layer.input_offset,
                offset + layer.input_offset,
                layer.input_count,
            )
    end
end

function gradient!(g::Panel, net::Perceptron, tape, offset, cotangent_offset, count)
    for layer in net.layers
        gradient!(g, layer, tape, offset, cotangent_offset, count)
    end
end

"`linear(a) + network(a)`. It uses `2 * value_row_count` rows of a tape."
struct Block{T, N <: AbstractNetwork}
    linear::Dense{T}
    network::N
    value_row_count::Int
end

"A block with hidden layers of the given `widths`, which read the first `fan_in` inputs."
function Block{T}(
    input_count,
    output_count,
    parameter_offset;
    widths = Int[],
    fan_in = input_count,
) where {T}
    next_aligned(offset, row_count) = offset + pad_row_count(T, row_count) + 1
    linear = Dense{T}(
        output_count,
        input_count,
        true,
        parameter_offset,
        1,
        next_aligned(1, input_count),
    )
    parameter_offset += count_parameters(linear)
    layers = Dense{T}[]
    input_offset = linear.input_offset
    next_offset = next_aligned(linear.output_offset, output_count)
    for unit_count in widths
        push!(
            layers,
            Dense{T}(unit_count, fan_in, true, parameter_offset, input_offset, next_offset),
        )
        parameter_offset += count_parameters(layers[end])
        fan_in = unit_count
        input_offset = next_offset
        next_offset = next_aligned(next_offset, unit_count)
    end
    isempty(widths) ||
        push!(
            layers,
            Dense{T}(
                output_count,
                fan_in,
                false,
                parameter_offset,
                input_offset,
                linear.output_offset,
            ),
        )
    return Block(linear, Perceptron(layers), next_offset)
end

count_parameters(block::Block) = count_parameters(block.linear) + count_parameters(block.network)
get_parameter_blocks(block::Block) = get_parameter_blocks(Any[block.linear, block.network])

function load_parameters!(block::Block, p)
    load_parameters!(block.linear, p)
    load_parameters!(block.network, p)
end

"Return the offsets of a block's inputs, outputs and their cotangents in tape column `slot`."
@inline function get_tape_offsets(block::Block, tape, slot)
    offset = (slot - 1) * size(tape, 1)
    cotangent_offset = offset + block.value_row_count
    (; input_offset, output_offset) = block.linear
    return (; offset, cotangent_offset, a = offset + input_offset, f = offset +
        output_offset, ā = cotangent_offset + input_offset, f̄ = cotangent_offset + output_offset)
end

@inline function forward!(block::Block, tape, slot)
    (; offset) = get_tape_offsets(block, tape, slot)
    forward!(block.linear, tape, offset, false)
    forward!(block.network, tape, offset)
end

@inline function pullback!(block::Block, tape, slot, pullback_count)
    (; offset, cotangent_offset) = get_tape_offsets(block, tape, slot)
    pullback!(block.linear, tape, cotangent_offset, pullback_count, false)
    pullback!(block.network, tape, offset, cotangent_offset, pullback_count)
end

function gradient!(g::Panel, block::Block, tape, slots)
    (; offset, cotangent_offset) = get_tape_offsets(block, tape, first(slots))
    gradient!(g, block.linear, tape, offset, cotangent_offset, length(slots))
    gradient!(g, block.network, tape, offset, cotangent_offset, length(slots))
end
