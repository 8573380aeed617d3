# The fixed list of operations that a user's equations are made of.

# Where Julia would throw a `DomainError` these give NaN, which a solver takes as a failed step.
apply_in_domain(f, a, low, high) = low <= a <= high ? f(a) : oftype(a, NaN)
apply_if_finite(f, a) = isfinite(a) ? f(a) : oftype(a, NaN)
power(a, b) = a < 0 && b != floor(b) ? oftype(a, NaN) : a^b

"Each function's value `y`, and its derivatives by its arguments `a` and `b`."
const FUNCTIONS = (
    power = (:(power(a, b)), :(b * power(a, b - 1)), :(y * apply_in_domain(log, a, 0, Inf))),
    arctan2 = (:(atan(a, b)), :(b / (a^2 + b^2)), :(-a / (a^2 + b^2))),
    sqrt = (:(apply_in_domain(sqrt, a, 0, Inf)), :(1 / 2y), 0),
    exp = (:(exp(a)), :y, 0),
    expm1 = (:(expm1(a)), :(y + 1), 0),
    log = (:(apply_in_domain(log, a, 0, Inf)), :(1 / a), 0),
    log1p = (:(apply_in_domain(log1p, a, -1, Inf)), :(1 / (1 + a)), 0),
    sin = (:(apply_if_finite(sin, a)), :(apply_if_finite(cos, a)), 0),
    cos = (:(apply_if_finite(cos, a)), :(-apply_if_finite(sin, a)), 0),
    tanh = (:(tanh(a)), :(1 - y^2), 0),
    arcsin = (:(apply_in_domain(asin, a, -1, 1)), :(1 / apply_in_domain(sqrt, 1 - a^2, 0, 1)), 0),
    arctan = (:(atan(a)), :(1 / (1 + a^2)), 0),
    floor = (:(floor(a)), 0, 0),
)

"""
| operation | operands | numbers | value |
|:--|:--|:--|:--|
| `constant` | | `c` | `c` |
| `parameter` | | `k` | `p[k + 1]` |
| `lookup` | `i` | `k, n` | `p[k + 1 + i]`, for an integer `i` below `n` |
| `select` | `a, b, c, d` | | `a < b ? c : d` |
| `sum` | `a...` | `w...` | `Σ wᵢ aᵢ` |
| `network` | `a...` | `k, output_count, widths...` | a perceptron whose weights follow `p[k]` |
| `transport` | `s, 1 / window` | `k, order` | the derivatives of the memory of `s` that follows `x[k]` |
"""
const PRIMITIVES = (
    :constant,
    :parameter,
    :lookup,
    :add,
    :subtract,
    :multiply,
    :divide,
    :select,
    :sum,
    :network,
    :transport,
    keys(FUNCTIONS)...,
)

"`op\"add\"` is the code of that operation."
macro op_str(name)
    return findfirst(==(Symbol(name)), PRIMITIVES)
end

for (name, column) in (
        (:evaluate_elementary, 1),
        (:derivative_by_first, 2),
        (:derivative_by_second, 3),
    )
    branches = map(collect(pairs(FUNCTIONS))) do (operation, formulas)
        code = findfirst(==(operation), PRIMITIVES)
        :(code == $code && return convert(V, $(formulas[column])))
    end
    @eval @noinline function $name(code, a::V, b::V, y::V) where {V <: Real}
        $(branches...)
        return zero(V)
    end
    @eval @noinline function $name(code, a::V, b::V, y::V) where {V <: Lanes}
        return gather(l -> $name(code, lane(a, l), lane(b, l), lane(y, l)), V)
    end
end

"""
Replace a non-finite derivative by zero. Otherwise `sqrt` at zero, or an untaken branch, would
make every gradient NaN.
"""
@inline finite_or_zero(derivative::V) where {V} = ifless(
    abs(derivative),
    convert(V, Inf),
    derivative,
    zero(V),
)
