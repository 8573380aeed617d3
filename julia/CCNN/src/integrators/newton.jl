"""
Solves the implicit stages `X = base + hγ f(X)` by Newton's method. `inverses[:, :, slot]`
stores `(I - hγ ∂f/∂x)⁻¹` at each solved stage, for the stage's pullback.
"""
struct NewtonSolver{V}
    matrix::Matrix{V}
    inverses::Array{V, 3}
    X::Vector{V}
    λ::Vector{V}
    x̄::Vector{V}
end

NewtonSolver{V}(n, slots) where {V} = NewtonSolver{V}(
    zeros(V, n, 2n),
    zeros(V, n, n, slots),
    zeros(V, n),
    zeros(V, n),
    zeros(V, n),
)

const MAX_NEWTON_ITERATIONS = 24

"Turn `[A I]` into `[I A⁻¹]` by Gauss-Jordan elimination. Pivoting is per lane."
function eliminate!(M::Matrix)
    n = size(M, 1)
    @inbounds for k in 1:n
        for i in (k + 1):n
            pivot, candidate = abs(M[k, k]), abs(M[i, k])
            for j in k:(2n)
                a, b = M[k, j], M[i, j]
                M[k, j], M[i, j] = ifless(pivot, candidate, b, a), ifless(pivot, candidate, a, b)
            end
        end
        scale = 1 / M[k, k]
        for j in (k + 1):(2n)
            pivot_row = M[k, j] * scale
            for i in 1:n
                M[i, j] = madd(-M[i, k], pivot_row, M[i, j])
            end
            M[k, j] = pivot_row
        end
    end
end

function invert_iteration_matrix!(newton::NewtonSolver{V}, system, hγ, tape, slot) where {V}
    M, n = newton.matrix, length(newton.X)
    jacobian!(M, system, newton.λ, newton.x̄, tape, slot)
    for j in 1:n, i in 1:n
        M[i, n + j] = i == j ? one(V) : zero(V)
        M[i, j] = M[i, n + j] - hγ * M[i, j]
    end
    eliminate!(M)
    copyto!(newton.inverses, (slot - 1) * n^2 + 1, M, n^2 + 1, n^2)
end

"Multiply `v` in place by the leading block of the stage's inverse, or of its transpose."
function apply_inverse!(v, newton::NewtonSolver{V}, slot; transposed = false) where {V}
    (; inverses, λ) = newton
    copyto!(λ, v)
    @inbounds for i in eachindex(v)
        sum = zero(V)
        for j in eachindex(v)
            sum = madd(transposed ? inverses[j, i, slot] : inverses[i, j, slot], λ[j], sum)
        end
        v[i] = sum
    end
    return v
end

"""
The magnitude against which Newton's correction to `X[i]` is tested, for states in user units.
Adaptive steps converge to a hundredth of their error tolerance. Fixed steps converge to rounding:
that of the state itself, or after half of the iterations that of the largest state.
"""
@inline function get_newton_scale(X, base, i, iteration, (abstol, reltol), tolerance)
    reltol > 0 && return abs(X[i]) + (abstol[i] + reltol * abs(X[i])) / (100 * tolerance)
    magnitude = 2iteration > MAX_NEWTON_ITERATIONS ? mapreduce(abs, lane_max, X) : abs(X[i])
    return magnitude + abs(base[i]) + floatmin()
end

"""
Set `k` to the derivative at the implicit stage, iterating from `guess`. Lanes that do not
converge get NaN.
"""
function solve_implicit_stage!(
    k,
    newton,
    batch,
    base,
    guess,
    hγ::V,
    θ,
    tape,
    slot,
    tolerances,
) where {V}
    X, correction, user_units = copyto!(newton.X, guess), newton.x̄, has_user_units(batch.system)
    tolerance = convert(V, 1000 * eps(typeof(lane(hγ, 1))))
    change = one(V)
    for iteration in 1:MAX_NEWTON_ITERATIONS
        evaluate_rhs!(k, batch, X, θ, tape, slot)
        iteration % 3 == 1 && invert_iteration_matrix!(newton, batch.system, hγ, tape, slot)
        for i in eachindex(X)
            correction[i] = madd(hγ, k[i], base[i]) - X[i]
        end
        apply_inverse!(correction, newton, slot)
        previous, change = change, zero(V)
        for i in eachindex(X)
            # A converged lane stops, so that its result does not depend on the other lanes.
            δ = user_units ? ifless(tolerance, previous, correction[i], zero(V)) : correction[i]
            X[i] += δ
            scale = user_units ?
                get_newton_scale(X, base, i, iteration, tolerances, tolerance) :
                1 + abs(X[i])
            change = lane_max(change, abs(δ) / scale)
        end
        sum_lanes(ifless(tolerance, change, one(V), zero(V))) == 0 && break
    end
    evaluate_rhs!(k, batch, X, θ, tape, slot)
    invert_iteration_matrix!(newton, batch.system, hγ, tape, slot)
    for i in eachindex(k)
        # `f(X)` would amplify the remaining error in `X` by the stiffness.
        derivative = user_units ? ifless(zero(V), hγ, (X[i] - base[i]) / hγ, k[i]) : k[i]
        k[i] = ifless(tolerance, change, convert(V, NaN), derivative)
    end
end
