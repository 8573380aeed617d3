"""
    System{T}

The interface between a model and the integrators. `x` is the state, `u` the input and `t` the
time since the record's start. Their elements are `T` or lanes of `T`.

| function | effect |
|:--|:--|
| `sizes(system)` | returns the system's [`Sizes`](@ref) |
| `get_parameter_blocks(system)` | lists the [`ParameterBlock`](@ref)s, to check against Python's |
| `load_parameters!(system, p)` | sets the parameters |
| `initial_state!(x, system, context, tape)` | computes a segment's initial state |
| `initial_state_gradient!(g, system, context, x̄, tape)` | adds its pullback to `g` |
| `rhs!(dx, system, x, u, t, tape, slot)` | computes `dx/dt`, with intermediates in column `slot` |
| `rhs_pullback!(x̄, system, λ, tape, slot)` | sets `x̄`, the leading entries of `[x̄; ū]` |
| `rhs_gradient!(g, system, tape, slots)` | adds the parameter gradient of those pullbacks to `g` |
| `observe!(y, system, x, u, t, tape)` | computes the outputs |
| `observe_pullback!(x̄, g, system, ȳ, tape)` | adds its pullback to `x̄` and `g` |

Threads share a system, so only `load_parameters!` may mutate it.
"""
abstract type System{T} end

"""
The dimensions of a system. Only the first `sensitive_count` states depend on the parameters, and
the other states do not depend on those. A tape column has `tape_height` rows.
"""
Base.@kwdef struct Sizes
    state_count::Int
    sensitive_count::Int = state_count
    input_count::Int
    output_count::Int
    context_size::Int = state_count
    parameter_count::Int
    tape_height::Int
end

sizes(system::System) = system.sizes
has_memory(system::System) = hasproperty(system, :memories) && !isempty(system.memories)
allocate_tape(system::System, ::Type{V}, slots) where {V} = allocate_buffer(
    V,
    sizes(system).tape_height,
    slots,
)

"""
Whether dense output is valid: the system has no inputs, its outputs depend only on the state, and
its right-hand side has no pulse that the stages of a long step could miss.
"""
is_smooth(::System) = false

"Whether states and time are in a user's units, so that no solver test may assume their scale."
has_user_units(::System) = false

"Whether each state's absolute tolerance is `system.peak_ratios` times its peak magnitude."
has_relative_abstol(::System) = false

"By default the context is the initial state."
initial_state!(x, ::System, context, _) = copyto!(x, context)
initial_state_gradient!(_, ::System, _, _, _) = nothing

"By default the outputs are the leading states."
@inline function observe!(y, ::System, x, _, _, _)
    @inbounds for i in eachindex(y)
        y[i] = x[i]
    end
end

@inline function observe_pullback!(x̄, _, ::System, ȳ, _)
    @inbounds for i in eachindex(ȳ)
        x̄[i] += ȳ[i]
    end
end

"Make `λ` the `i`th unit vector."
@inline function set_unit_vector!(λ, i)
    fill!(λ, zero(eltype(λ)))
    λ[i] = one(eltype(λ))
    return λ
end

"Set `J[i, :]` to the derivatives of `dx[i]` by the entries that `x̄` holds, at `slot`."
function jacobian!(J, system::System, λ, x̄, tape, slot)
    for i in eachindex(λ)
        rhs_pullback!(x̄, system, set_unit_vector!(λ, i), tape, slot)
        for j in eachindex(x̄)
            J[i, j] = x̄[j]
        end
    end
end
