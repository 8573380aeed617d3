"A system whose states are the memories of its inputs. It computes contexts from signals."
struct TransportSystem{T} <: System{T}
    sizes::Sizes
    memories::Vector{Memory{T}}
end

"`windows[c + (l - 1) * channel_count]` is that of channel `c` at level `l`."
function TransportSystem{T}(channel_count, order, windows) where {T}
    state_count = length(windows) * order
    memories = map(enumerate(windows)) do (m, window)
        Memory{T}(order, 1 / window, (m - 1) * order, state_count + mod1(m, channel_count))
    end
    sizes = Sizes(;
        state_count,
        input_count = channel_count,
        output_count = 0,
        parameter_count = 0,
        tape_height = 1,
    )
    return TransportSystem{T}(sizes, memories)
end

get_parameter_blocks(::TransportSystem) = ParameterBlock[]
load_parameters!(::TransportSystem, _) = nothing
rhs_gradient!(_, ::TransportSystem, _, _) = nothing

function rhs!(dx, system::TransportSystem, x, u, _, _, _)
    for memory in system.memories
        transport!(dx, memory, x, u)
    end
end

function rhs_pullback!(x̄, system::TransportSystem, λ, _, _)
    fill!(x̄, zero(eltype(x̄)))
    for memory in system.memories
        transport_pullback!(x̄, memory, λ)
    end
end
