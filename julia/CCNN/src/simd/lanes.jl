"""
    Lanes{T,W}

`W` numbers that go through the same arithmetic, one for each segment of a batch. Code
written for an element type `V` runs on one trajectory (`V = T`) or on `W` at once.

A `Lanes` is 64 bytes on every processor, so the order of sums is the same everywhere.
"""
struct Lanes{T, W}
    data::NTuple{W, VecElement{T}}
end

const Float = Union{Float32, Float64}

lanes_type(::Type{Float64}) = Lanes{Float64, 8}
lanes_type(::Type{Float32}) = Lanes{Float32, 16}
lane_count(::Type{<:Real}) = 1
lane_count(::Type{Lanes{T, W}}) where {T, W} = W

"The value whose lane `l` is `f(l)`."
@inline gather(f::F, ::Type{V}) where {F, V <: Real} = convert(V, f(1))
@inline gather(f::F, ::Type{Lanes{T, W}}) where {F, T, W} = Lanes{T, W}(ntuple(
    l -> VecElement(convert(T, @inline f(l))),
    Val(W),
))

@inline lane(x::Real, _) = x
@inline lane(x::Lanes, l) = @inbounds x.data[l].value

@inline Base.convert(::Type{V}, x::Real) where {V <: Lanes} = gather(_ -> x, V)
@inline Base.zero(::Type{V}) where {V <: Lanes} = convert(V, 0)
@inline Base.one(::Type{V}) where {V <: Lanes} = convert(V, 1)

for (T, W, float, int, bits) in (
        (Float64, 8, "double", "i64", 52),
        (Float32, 16, "float", "i32", 23),
    )
    V, raw = Lanes{T, W}, NTuple{W, VecElement{T}}
    f, i = "<$W x $float>", "<$W x $int>"
    shift = join(fill("$int $bits", W), ", ")
    for (name, arity, code) in (
            (:(Base.:+), 2, "%r = fadd $f %0, %1"),
            (:(Base.:-), 2, "%r = fsub $f %0, %1"),
            (:(Base.:*), 2, "%r = fmul $f %0, %1"),
            (:(Base.:/), 2, "%r = fdiv $f %0, %1"),
            (:(Base.:-), 1, "%r = fneg $f %0"),
            (:(Base.muladd), 3, "%p = fmul contract $f %0, %1\n%r = fadd contract $f %p, %2"),
            (:ifless, 4, "%c = fcmp olt $f %0, %1\n%r = select <$W x i1> %c, $f %2, $f %3"),
            (
                :low_bits_as_exponent,
                1,
                "%a = bitcast $f %0 to $i\n%b = shl $i %a, <$shift>\n%r = bitcast $i %b to $f",
            ),
        )
        args = [Symbol(:x, k) for k in 1:arity]
        @eval @inline $name($((:($a::$V) for a in args)...)) = $V(Base.llvmcall(
            $("$code\nret $f %r"),
            $raw,
            $(NTuple{arity, raw}),
            $((:($a.data) for a in args)...),
        ))
    end
end

@inline Base.:+(x::Lanes) = x
for op in (:+, :-, :*, :/)
    @eval @inline Base.$op(a::V, b::Real) where {V <: Lanes} = $op(a, convert(V, b))
    @eval @inline Base.$op(a::Real, b::V) where {V <: Lanes} = $op(convert(V, a), b)
end

"`a < b ? x : y`, lane by lane."
@inline ifless(a::Real, b::Real, x, y) = ifelse(a < b, x, y)
@inline Base.abs(x::V) where {V <: Lanes} = ifless(x, zero(V), -x, x)
@inline lane_max(a, b) = ifless(a, b, b, a)

"`a * b + c` in the type of `c`."
@inline madd(a, b, c::V) where {V} = muladd(convert(V, a), convert(V, b), c)

"The pairwise sum over lanes."
@inline sum_lanes(x::Real) = x

for (T, W, float) in ((Float64, 8, "double"), (Float32, 16, "float"))
    code, last = "", "%0"
    for n in W .÷ 2 .^ (1:trailing_zeros(W))
        for (name, first) in (("low", 0), ("high", n))
            mask, type = join(("i32 $(first + k)" for k in 0:(n - 1)), ", "), "<$(2n) x $float>"
            code *= "%$name$n = shufflevector $type $last, $type undef, <$n x i32> <$mask>\n"
        end
        code, last = code * "%sum$n = fadd <$n x $float> %low$n, %high$n\n", "%sum$n"
    end
    code *= "%r = extractelement <1 x $float> $last, i32 0\nret $float %r"
    @eval @inline sum_lanes(x::Lanes{$T, $W}) = Base.llvmcall(
        $code,
        $T,
        Tuple{NTuple{$W, VecElement{$T}}},
        x.data,
    )
end

# A float's bits, read as an integer, are a piecewise linear approximation of its logarithm. The
# errors, 0.05 for `log2` and 4% for `exp2`, are small enough for step size control.
@inline approximate_log2(x::Float64) = reinterpret(Int64, x) * 0x1p-52 - 1022.957
@inline approximate_exp2(y::Float64) = reinterpret(
    Float64,
    unsafe_trunc(Int64, (y + 1022.957) * 0x1p52),
)

# Taylor coefficients of (exp(r) - 1 - r) / r², enough for |r| ≤ log(2) / 2.
const EXPM1_64 = Tuple(1 / factorial(k) for k in 2:13)
const EXPM1_32 = Tuple(Float32(1 / factorial(k)) for k in 2:7)

"`Σ c[k] rᵏ⁻¹` by Estrin's scheme, which has a short dependency chain."
@generated function evaluate_estrin(r::V, c::NTuple{N}) where {V, N}
    terms, power = Any[:(convert(V, c[$k])) for k in 1:N], :r
    while length(terms) > 1
        terms = [
            k < length(terms) ? :(madd($(terms[k + 1]), $power, $(terms[k]))) : terms[k]
            for k in 1:2:length(terms)
        ]
        power = :($power * $power)
    end
    return :(@inline; $(only(terms)))
end

"`tanh(x) = e / (e + 2)` with `e = expm1(2x) = 2ᵏ expm1(r) + (2ᵏ - 1)`. NaN stays NaN."
@inline function Base.tanh(x::V) where {T, V <: Lanes{T}}
    limit = convert(V, 20)
    x = ifless(x, -limit, -limit, x)
    x = ifless(limit, x, limit, x)
    # Adding this rounds to an integer k, and leaves the exponent of 2ᵏ in the low bits.
    rounding_constant = convert(V, T === Float64 ? 0x1.8p52 + 1023 : 0x1.8p23 + 127)
    shifted = madd(x, 2 / log(2), rounding_constant)
    r = madd(shifted - rounding_constant, -log(2), x + x)
    expm1_remainder = madd(r * r, evaluate_estrin(r, T === Float64 ? EXPM1_64 : EXPM1_32), r)
    power = low_bits_as_exponent(shifted)
    e = madd(power, expm1_remainder, power - 1)
    return e / (e + 2)
end
