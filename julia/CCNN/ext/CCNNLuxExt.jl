"Lux models as the network of a CCNN, and the CCNN as a Lux layer for DiffEqFlux."
module CCNNLuxExt

import CCNN
import ChainRulesCore
import DiffEqFlux
import Lux
import Zygote
using CCNN: Block, Panel, UnsupportedSettingError, gather, lane, sizes, lane_count
using ComponentArrays: ComponentArray, getaxes, getdata
using Random: AbstractRNG, Xoshiro

"""
A Lux model that reads `input_count` values after `input_offset` on the tape, and adds
`output_count` after `output_offset`.
"""
struct LuxNetwork{M, P, S} <: CCNN.AbstractNetwork
    model::M
    ps::P
    st::S
    input_count::Int
    output_count::Int
    parameter_offset::Int
    input_offset::Int
    output_offset::Int
end

"Return parameters from `seed`, and a fixed Lux state, since a model file does not store it."
function setup(::Type{T}, model, seed, input_count, output_count) where {T}
    model isa Lux.AbstractLuxLayer ||
        throw(UnsupportedSettingError("invalid_network", "network must be a Lux model."))
    cast = T === Float64 ? Lux.f64 : Lux.f32
    ps = ComponentArray{T}(ComponentArray(Lux.initialparameters(Xoshiro(seed), model)))
    st = Lux.testmode(cast(Lux.initialstates(Xoshiro(0), model)))
    shape = try
        size(first(model(zeros(T, input_count, 2), ps, st)))
    catch error
        CCNN.format_error(error)
    end
    shape == (output_count, 2) ||
        throw(UnsupportedSettingError(
            "invalid_network",
            "The network must map $input_count inputs to $output_count outputs, but a batch of " *
                "2 returned: $shape. Pass a function of (inputs, outputs) that builds the network.",
        ))
    return ps, st
end

CCNN.initialize_lux_parameters(model, seed, input_count, output_count) = getdata(first(setup(
    Float64,
    model,
    seed,
    input_count,
    output_count,
)))

function CCNN.create_lux_block_constructor(::Type{T}, model) where {T}
    return function (input_count, output_count, parameter_offset; _...)
        (; linear, value_row_count) = Block{T}(input_count, output_count, parameter_offset)
        ps, st = setup(T, model, 0, input_count, output_count)
        parameter_offset += CCNN.count_parameters(linear)
        network = LuxNetwork(
            model,
            ps,
            st,
            input_count,
            output_count,
            parameter_offset,
            linear.input_offset,
            linear.output_offset,
        )
        return Block(linear, network, value_row_count)
    end
end

CCNN.count_parameters(net::LuxNetwork) = length(net.ps)
CCNN.get_parameter_blocks(net::LuxNetwork) = [(net.parameter_offset, length(net.ps), 1)]
CCNN.load_parameters!(net::LuxNetwork, p) = copyto!(
    getdata(net.ps),
    1,
    p,
    net.parameter_offset + 1,
    length(net.ps),
)

"Copy tape rows to a matrix with a column for each lane."
read_matrix(tape::Matrix{V}, offset, row_count) where {V} = [
    lane(tape[offset + i], l)
    for i in 1:row_count, l in 1:lane_count(V)
]

function add!(tape::Matrix{V}, offset, values, row_count) where {V}
    for i in 1:row_count
        tape[offset + i] += gather(l -> values[i, l], V)
    end
end

apply(net::LuxNetwork, a, ps) = first(net.model(a, ps, net.st))

function CCNN.forward!(net::LuxNetwork, tape, offset)
    add!(
        tape,
        offset + net.output_offset,
        apply(net, read_matrix(tape, offset + net.input_offset, net.input_count), net.ps),
        net.output_count,
    )
end

function CCNN.pullback!(net::LuxNetwork, tape, offset, cotangent_offset, pullback_count)
    _, pullback = Zygote.pullback(
        a -> apply(net, a, net.ps),
        read_matrix(tape, offset + net.input_offset, net.input_count),
    )
    (ā,) = pullback(read_matrix(tape, cotangent_offset + net.output_offset, net.output_count))
    ā === nothing || add!(tape, cotangent_offset + net.input_offset, ā, pullback_count)
end

function CCNN.gradient!(g::Panel, net::LuxNetwork, tape, offset, cotangent_offset, count)
    for shift in range(0; step = size(tape, 1), length = count)
        a = read_matrix(tape, offset + shift + net.input_offset, net.input_count)
        axes = getaxes(net.ps)
        _, pullback = Zygote.pullback(p -> apply(net, a, ComponentArray(p, axes)), getdata(net.ps))
        (p̄,) = pullback(read_matrix(
            tape,
            cotangent_offset + shift + net.output_offset,
            net.output_count,
        ))
        p̄ === nothing || (view(g.data, (g.offset + net.parameter_offset) .+ eachindex(p̄)) .+= p̄)
    end
end

"""
A vector field as a Lux layer. DiffEqFlux does not pass time to its layers, so the state is `[x;
t]`. `rhs(x, p, t)` returns `dx/dt`, and `pullback(λ, x, p, t)` its pullback to `x` and to `p`.
"""
struct VectorFieldLayer <: Lux.AbstractLuxLayer
    rhs::Any
    pullback::Any
    initialize::Any
    build_state::Any
end

function Lux.initialparameters(rng::AbstractRNG, field::VectorFieldLayer)
    return (; weights = field.initialize(rng))
end

(field::VectorFieldLayer)(z, ps, st) = evaluate_field(field, z, ps.weights), st
Base.show(io::IO, ::VectorFieldLayer) = print(io, "CCNN.lux_layer(…)")

evaluate_field(field::VectorFieldLayer, z::AbstractVector{T}, p) where {T} = push!(
    field.rhs(z[1:(end - 1)], p, z[end])::Vector{T},
    1,
)

function ChainRulesCore.rrule(
    ::typeof(evaluate_field),
    field::VectorFieldLayer,
    z::AbstractVector{T},
    p,
) where {T}
    function pullback(cotangent)
        λ = Vector{T}(ChainRulesCore.unthunk(cotangent))[1:(end - 1)]
        x̄, p̄ = field.pullback(λ, z[1:(end - 1)], p, z[end])::NTuple{2, Vector{T}}
        # Time depends on no parameter, so its cotangent never reaches one.
        return ChainRulesCore.NoTangent(), ChainRulesCore.NoTangent(), push!(x̄, 0), p̄
    end
    return evaluate_field(field, z, p), pullback
end

function CCNN.lux_pullback(problem, cotangents, algorithm, sensealg, options)
    (; f, u0, p, tspan) = problem
    fill_output(out, g, arguments...) = (g(out, arguments...); out)
    field = VectorFieldLayer(
        (x, _, s) -> fill_output(similar(x), f.f, x, p, s),
        (λ, x, _, s) -> (
            fill_output(similar(x), f.vjp, λ, x, p, s),
            fill_output(similar(p), f.vjp_p, λ, x, p, s),
        ),
        nothing,
        nothing,
    )
    # The adjoint stops at the `saveat` times, so those serve as its `tstops`.
    model = DiffEqFlux.NeuralODE(
        field,
        tspan,
        algorithm;
        options...,
        saveat = options.tstops,
        sensealg,
    )
    solve(z, ps) = Array(first(model(z, ps, (;))))
    _, pullback = Zygote.pullback(solve, [u0; 0], ComponentArray(; weights = p))
    z̄, p̄ = pullback(stack(λ -> [λ; 0], cotangents))
    return z̄[1:(end - 1)], getdata(p̄)
end

function CCNN.lux_layer(;
    outputs,
    order,
    window,
    inputs = 0,
    input = _ -> Float64[],
    hidden = 0,
    widths = [16],
    rate = 1.0,
    output_memory = true,
    network = nothing,
    T = Float64,
)
    field = network === nothing ? Block{T} : CCNN.create_lux_block_constructor(T, network)
    sizing = (; output_count = outputs, input_count = inputs, hidden_count = hidden)
    options = (; widths, order, window, rate, output_memory, input_memory = true, field)
    system = CCNN.NeuralSystem{T}(; sizing..., options...)
    (; state_count) = sizes(system)
    count, tape = CCNN.count_parameters(system.field), CCNN.allocate_tape(system, T, 1)
    function rhs(x, p, t)
        length(x) == state_count ||
            throw(DimensionMismatch(
                "the state has $(length(x) + 1) entries, not $(state_count + 1)",
            ))
        u = Vector{T}(input(t))
        length(u) == inputs ||
            throw(DimensionMismatch("input(t) has $(length(u)) entries, not $inputs"))
        CCNN.load_parameters!(system.field, p)
        dx = zeros(T, state_count)
        CCNN.rhs!(dx, system, Vector{T}(x), u, t, tape, 1)
        return dx
    end
    function pullback(λ, x, p, t)
        x̄, g = rhs(x, p, t), CCNN.allocate_buffer(T, count, 1)
        CCNN.rhs_pullback!(x̄, system, λ, tape, 1)
        CCNN.rhs_gradient!(Panel(g), system, tape, 1:1)
        return x̄, g[1:count]
    end
    function initialize(rng)
        p = T(0.1) * randn(rng, T, count)
        network === nothing && return p
        network_parameters = CCNN.initialize_lux_parameters(
            network,
            rand(rng, UInt),
            state_count + inputs,
            outputs + hidden,
        )
        return copyto!(p, count - length(network_parameters) + 1, network_parameters)
    end
    function build_state(y, t)
        x = [Vector{T}(y); zeros(T, state_count - outputs)]
        for memory in system.memories
            x[memory.offset + 1] = [x; input(t)][memory.source]
        end
        return push!(x, t)
    end
    return VectorFieldLayer(rhs, pullback, initialize, build_state)
end

CCNN.lux_state(field::VectorFieldLayer, y, t = 0) = field.build_state(y, t)

end
