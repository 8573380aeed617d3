"""
An in-place function with SciML's signatures, which stores its arguments in itself and calls
`f(arguments)`. Its type does not depend on `f`, so each solver is compiled once for all systems,
and Tsit5 can be precompiled.
"""
mutable struct ErasedFunction{T} <: Function
    const f::Any
    out::Vector{T}
    λ::Vector{T}
    x::Vector{T}
    s::Float64
end

ErasedFunction{T}(@nospecialize(f)) where {T} = ErasedFunction{T}(f, T[], T[], T[], 0.0)

function (arguments::ErasedFunction{T})(out, x, _, s) where {T}
    entries = out isa SparseMatrixCSC ? nonzeros(out) : vec(out)
    arguments.out = entries isa Vector{T} ? entries : Vector{T}(undef, length(entries))
    arguments.x, arguments.s = x, s
    arguments.f(arguments)
    arguments.out === entries || copyto!(entries, arguments.out)
    return nothing
end

function (arguments::ErasedFunction)(out, λ, x, p, s)
    arguments.λ = λ
    return arguments(out, x, p, s)
end

"Read `count` elements of lanes from a solver's plain vector."
function unpack!(values::Array{V}, flat, count = length(values)) where {V}
    @inbounds for i in 1:count
        values[i] = gather(l -> @inbounds(flat[(i - 1) * lane_count(V) + l]), V)
    end
    return values
end

"Write `factor * values` to a solver's plain vector."
function pack!(flat, values::Array{V}, factor = one(V)) where {V}
    @inbounds for i in 1:(length(flat) ÷ lane_count(V))
        value = factor * values[i]
        for l in 1:lane_count(V)
            flat[(i - 1) * lane_count(V) + l] = lane(value, l)
        end
    end
    return flat
end

"""
A batch's ODE over `interval_range`, in the time `s` that counts intervals from the range's start:
`dx/ds = span * f(x, u, t)`. This gives all segments a common time base. The right-hand side is
continuous within the range.
"""
mutable struct BatchODE{V, S}
    const batch::Batch{V, S}
    interval_range::UnitRange{Int}
    const x::Vector{V}
    const dx::Vector{V}
    const λ::Vector{V}
    const x̄::Vector{V}
    const tape::Matrix{V}
end

function BatchODE(batch::Batch{V}) where {V}
    vectors = (allocate_buffer(V, sizes(batch.system).state_count) for _ in 1:4)
    return BatchODE(batch, 0:0, vectors..., CCNN.allocate_tape(batch.system, V, 1))
end

"The maximum number of intervals in a range, which bounds the memory of its dense solution."
const MAX_RANGE_LENGTH = 256

"The intervals from `first` on over which neither the input nor the spacing jumps."
function find_continuous_range(batch::Batch{V}, first) where {V}
    load_interval!(batch, first)
    spans, last = copy(batch.spans), first
    rounding = convert(V, 64 * eps(typeof(lane(batch.span, 1))))
    while last + 1 < min(batch.interval_count, first + MAX_RANGE_LENGTH)
        end_input = copy(CCNN.evaluate_input!(batch, one(V)))
        load_interval!(batch, last + 1)
        jumps = abs.(CCNN.evaluate_input!(batch, zero(V)) .- end_input)
        CCNN.has_user_units(batch.system) && (jumps ./= abs.(end_input) .+ floatmin())
        jump = sum(jumps; init = zero(V))
        CCNN.sum_lanes(CCNN.ifless(rounding, jump, one(V), zero(V))) == 0 || break
        all(l -> isapprox(spans[l], batch.spans[l]; rtol = 1.0e-9), eachindex(spans)) || break
        last += 1
    end
    return first:last
end

"Evaluate the right-hand side at `x` and `s + shift`, reading the input of the interval at `s`."
function evaluate!(ode::BatchODE{V}, x, s, shift = 0.0) where {V}
    (; batch, interval_range) = ode
    CCNN.check_deadline()
    passed_count = isnan(s) ? 0 : floor(Int, clamp(s, 0, length(interval_range) - 1))
    batch.node == interval_range[passed_count + 1] ||
        load_interval!(batch, interval_range[passed_count + 1])
    CCNN.evaluate_rhs!(
        ode.dx,
        batch,
        unpack!(ode.x, x),
        convert(V, s - passed_count + shift),
        ode.tape,
        1,
    )
    return ode.dx
end

"Pull `span * λ` back through the last evaluation, to `x̄`."
function pullback_rhs!(x̄, ode::BatchODE, λ)
    for i in eachindex(λ)
        ode.λ[i] = ode.batch.span * λ[i]
    end
    CCNN.rhs_pullback!(x̄, ode.batch.system, ode.λ, ode.tape, 1)
    return x̄
end

"The derivative of `f(shift)` at 0 by central differences, as Rosenbrock methods need in time."
function time_derivative!(out::Vector{T}, f) where {T}
    step = cbrt(eps(T))
    out .= (f(step) .- f(-step)) ./ 2step
end

"Build the `ODEFunction` of the state. Its Jacobian is valid only for a single trajectory."
function build_state_function(ode::BatchODE{V}, ::Type{T}) where {V, T}
    (; batch, λ, x̄, tape) = ode
    (; state_count, parameter_count) = sizes(batch.system)
    g = allocate_buffer(T, parameter_count, 1)
    write_rhs!(out, arguments, shift) = pack!(
        out,
        evaluate!(ode, arguments.x, arguments.s, shift),
        batch.span,
    )
    function vjp(arguments)
        evaluate!(ode, arguments.x, arguments.s)
        pack!(arguments.out, pullback_rhs!(x̄, ode, unpack!(λ, arguments.λ)))
    end
    function vjp_p(arguments)
        evaluate!(ode, arguments.x, arguments.s)
        pullback_rhs!(x̄, ode, unpack!(λ, arguments.λ))
        CCNN.rhs_gradient!(Panel(fill!(g, 0)), batch.system, tape, 1:1)
        copyto!(arguments.out, 1, g, 1, parameter_count)
    end
    function jac(arguments)
        evaluate!(ode, arguments.x, arguments.s)
        CCNN.jacobian!(
            reshape(arguments.out, state_count, state_count),
            batch.system,
            λ,
            x̄,
            tape,
            1,
        )
        arguments.out .*= lane(batch.span, 1)
    end
    tgrad(arguments) = time_derivative!(
        arguments.out,
        shift -> write_rhs!(similar(arguments.out), arguments, shift),
    )
    return ODEFunction{true, SciMLBase.FullSpecialize}(
        ErasedFunction{T}(arguments -> write_rhs!(arguments.out, arguments, 0.0));
        vjp = ErasedFunction{T}(vjp),
        vjp_p = ErasedFunction{T}(vjp_p),
        jac = ErasedFunction{T}(jac),
        tgrad = ErasedFunction{T}(tgrad),
    )
end

"""
The variational equations `dS/ds = S Jₓᵀ + Jₚᵀ` for `S[p, i] = ∂xᵢ/∂p`, along the solution
`state_solution[]`. With the state solved beforehand they are linear, and their Jacobian is `Jₓ ⊗
I`.
"""
function build_sensitivity_function(
    ode::BatchODE{V},
    ::Type{T},
    state_solution::Ref{Any},
    implicit,
) where {V, T}
    (; batch, tape) = ode
    (; state_count, parameter_count, sensitive_count) = sizes(batch.system)
    S = allocate_buffer(V, parameter_count, sensitive_count)
    dS = allocate_buffer(V, parameter_count, sensitive_count)
    Jₓ = allocate_buffer(V, sensitive_count, sensitive_count)
    seed = allocate_buffer(V, sensitive_count)
    row = allocate_buffer(V, sensitive_count)
    x = zeros(T, state_count * lane_count(V))
    function linearize!(s, shift)
        state_solution[](x, T(clamp(s + shift, 0, length(ode.interval_range))))
        evaluate!(ode, x, s, shift)
        fill!(dS, zero(V))
        for i in 1:sensitive_count
            Jₓ[i, 1:sensitive_count] = pullback_rhs!(row, ode, CCNN.set_unit_vector!(seed, i))
            CCNN.rhs_gradient!(Panel(dS, (i - 1) * parameter_count), batch.system, tape, 1:1)
        end
    end
    function write_rhs!(out, arguments, shift)
        linearize!(arguments.s, shift)
        unpack!(S, arguments.x, parameter_count * sensitive_count)
        CCNN.add_outer_product!(
            Panel(dS),
            Panel(S),
            Panel(Jₓ),
            parameter_count,
            sensitive_count,
            sensitive_count,
        )
        return pack!(out, dS)
    end
    function jac(arguments)
        linearize!(arguments.s, 0.0)
        entries = reshape(arguments.out, sensitive_count, parameter_count, sensitive_count)
        for j in 1:sensitive_count, p in 1:parameter_count, i in 1:sensitive_count
            entries[i, p, j] = lane(Jₓ[i, j], 1)
        end
    end
    function tgrad(arguments)
        # The solution ends with the range, so the difference is centred at least `margin` inside
        # it.
        margin = cbrt(eps(T))
        centre = clamp(arguments.s, margin, length(ode.interval_range) - margin) - arguments.s
        time_derivative!(
            arguments.out,
            shift -> write_rhs!(similar(arguments.out), arguments, centre + shift),
        )
    end
    diagonal = sparse(1:parameter_count, 1:parameter_count, one(T))
    f = ErasedFunction{T}(arguments -> write_rhs!(arguments.out, arguments, 0.0))
    return ODEFunction{true, SciMLBase.FullSpecialize}(f;
        vjp = f, # never called; set so that both ODEFunctions share one compiled solver
        vjp_p = f,
        jac = ErasedFunction{T}(jac),
        tgrad = ErasedFunction{T}(tgrad),
        jac_prototype = implicit ?
            kron(sparse(ones(T, sensitive_count, sensitive_count)), diagonal) :
            nothing,
    )
end
