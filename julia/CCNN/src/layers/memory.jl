"""
The last `window` time units of one signal `s`, as `order` Legendre coefficients `c`.

`v(t, τ) = s(t - τ)` obeys the transport equation `∂v/∂t + ∂v/∂τ = 0` with `v(t, 0) = s(t)`.
With `v = Σ cᵢ Pᵢ(2τ/T - 1)` it becomes

    T ċᵢ = (2i + 1) ((-1)ⁱ (s - Σⱼ≤ᵢ (-1)ʲ cⱼ) - Σⱼ>ᵢ cⱼ)

which running sums give in O(order). `c` is `x[offset .+ (1:order)]`, and `s` is entry `source`
of `[x; u]`. Since `ċ ∝ 1/T`, the derivative of `ċ` by `log T` is `-ċ`.
"""
mutable struct Memory{T}
    const order::Int
    inverse_window::T
    const offset::Int
    const source::Int
end

"The memory's signal, when that is a state or an input."
@inline function get_signal(memory::Memory, x, u)
    source = memory.source
    return @inbounds source <= length(x) ? x[source] : u[source - length(x)]
end

@inline transport!(dx, memory::Memory, x, u) = advect!(dx, memory, x, get_signal(memory, x, u))

"Set the memory's derivatives for the signal `s`."
@inline function advect!(dx, memory::Memory, x, s)
    (; order, inverse_window, offset) = memory
    @inbounds begin
        boundary_residual, suffix_sum = -s, zero(eltype(x))
        for i in 1:order
            suffix_sum += x[offset + i]
        end
        factor = inverse_window
        for i in 1:order
            boundary_residual = -boundary_residual - x[offset + i]
            suffix_sum -= x[offset + i]
            dx[offset + i] = factor * (boundary_residual - suffix_sum)
            factor += 2inverse_window
        end
    end
end

"Add the pullback of `λ` to `x̄`, which holds the leading entries of `[x̄; ū]`."
@inline function transport_pullback!(x̄, memory::Memory, λ)
    memory.offset + memory.order <= length(x̄) || return nothing
    s̄ = advect_pullback!(x̄, memory, λ)
    memory.source <= length(x̄) && @inbounds x̄[memory.source] += s̄
    return nothing
end

"Add the memory's own part of the pullback to `x̄`, and return the signal's."
@inline function advect_pullback!(x̄, memory::Memory, λ)
    (; order, inverse_window, offset) = memory
    @inbounds begin
        s̄ = prefix_sum = zero(eltype(x̄))
        for i in order:-1:1
            s̄ = ((2i - 1) * inverse_window) * λ[offset + i] - s̄
        end
        alternating_sum = s̄
        for i in 1:order
            μ = ((2i - 1) * inverse_window) * λ[offset + i]
            x̄[offset + i] -= prefix_sum + alternating_sum
            prefix_sum += μ
            alternating_sum = μ - alternating_sum
        end
    end
    return s̄
end
