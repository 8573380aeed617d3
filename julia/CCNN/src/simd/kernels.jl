# The two dense matrix products that all layers use. With `Lanes` elements they vectorise across
# segments, and with scalars across rows. In the scalar case the last vector of a column extends
# into the padding that `allocate_buffer` and `pad_row_count` reserve.

const HAS_AVX512 = Sys.ARCH === :x86_64 &&
    "native" in replace.(Base.julia_cmd().exec, r"^-C" => "") &&
    Base.BinaryPlatforms.CPUID.test_cpu_feature(Base.BinaryPlatforms.CPUID.JL_X86_avx512f)
const TILE_SIZE = HAS_AVX512 ? 4 : 2

"`row_count` rounded up to whole vectors of `T`."
pad_row_count(::Type{T}, row_count) where {T} = cld(row_count, lane_count(lanes_type(T))) *
    lane_count(lanes_type(T))

"""
Allocate a zeroed matrix with at least `column_count` columns and trailing padding. Julia aligns
only arrays of at least 2 kB to a cache line, so smaller ones are enlarged.
"""
function allocate_buffer(::Type{V}, row_count, column_count) where {V}
    bytes = max(row_count, 1) * sizeof(V)
    return zeros(V, row_count, max(column_count + cld(64, bytes), cld(2112, bytes)))
end
allocate_buffer(::Type{V}, row_count) where {V} = resize!(
    zeros(V, max(row_count + 16, 2112 ÷ sizeof(V))),
    row_count,
)

"The type of a SIMD register for elements of type `V`."
register_type(::Type{V}) where {V} = V
register_type(::Type{T}) where {T <: Float} = lanes_type(T)
rows_per_register(::Type{V}) where {V} = lane_count(register_type(V)) ÷ lane_count(V)

@inline load_rows(::Type, A, i) = @inbounds A[i + 1]
@inline load_rows(::Type{T}, A, i) where {T <: Float} = GC.@preserve A unsafe_load(Ptr{lanes_type(
    T,
)}(pointer(A, i + 1)))
@inline store_rows!(A::Array, value, i) = @inbounds A[i + 1] = value
@inline store_rows!(A::Array{T}, value::V, i) where {T <: Float, V <:
    Lanes{T}} = GC.@preserve A unsafe_store!(Ptr{V}(pointer(A, i + 1)), value)

"""
`tape[target_offset .+ (1:m)] = weights[1:m, 1:n] * tape[source_offset .+ (1:n)]`, where `m` is
`row_count` and `n` is `column_count`. `accumulate` adds to the target.
"""
function multiply!(
    tape::Matrix{V},
    target_offset,
    weights::Matrix,
    row_count,
    source_offset,
    column_count,
    accumulate,
) where {V}
    rows_per_vector, row = rows_per_register(V), 0
    @inline function multiply_tiles(row, n::Val{N}) where {N}
        while row + (N - 1) * rows_per_vector < row_count
            multiply_tile!(
                tape,
                target_offset + row,
                weights,
                row,
                source_offset,
                column_count,
                accumulate,
                n,
            )
            row += N * rows_per_vector
        end
        return row
    end
    HAS_AVX512 && (row = multiply_tiles(row, Val(8)))
    multiply_tiles(multiply_tiles(multiply_tiles(row, Val(4)), Val(2)), Val(1))
    return nothing
end

@generated function multiply_tile!(
    tape::Matrix{V},
    target_offset,
    weights,
    offset,
    source_offset,
    column_count,
    accumulate,
    ::Val{M},
) where {V, M}
    # A narrow tile is latency-bound, so it uses N accumulators per row, over interleaved columns.
    N = M == 1 ? 4 : M == 2 ? 2 : 1
    return quote
        @inline
        rows_per_vector = rows_per_register(V)
        zero_vector = zero(register_type(V))
        stride = size(weights, 1)
        Base.@nexprs $N c -> Base.@nexprs $M r -> sum_r_c = zero_vector
        j = 0
        while j + $N <= column_count
            Base.@nexprs $N c -> begin
                x, w = @inbounds(tape[source_offset + j + c]), offset + (j + c - 1) * stride
                Base.@nexprs $M r -> sum_r_c = madd(
                    load_rows(V, weights, w + (r - 1) * rows_per_vector),
                    x,
                    sum_r_c,
                )
            end
            j += $N
        end
        Base.@nexprs $(N - 1) c -> if j + c <= column_count
            x, w = @inbounds(tape[source_offset + j + c]), offset + (j + c - 1) * stride
            Base.@nexprs $M r -> sum_r_c = madd(
                load_rows(V, weights, w + (r - 1) * rows_per_vector),
                x,
                sum_r_c,
            )
        end
        Base.@nexprs $M r -> begin
            sum = Base.@ncall $N (+) c -> sum_r_c
            row = target_offset + (r - 1) * rows_per_vector
            store_rows!(tape, accumulate ? load_rows(V, tape, row) + sum : sum, row)
        end
    end
end

"A matrix inside `data`: element `(i, j)` is `data[offset + i + (j - 1) * stride]`."
struct Panel{V}
    data::Matrix{V}
    offset::Int
    stride::Int
end
Panel(data::Matrix, offset = 0) = Panel(data, offset, size(data, 1))

"`C[i, j] += Σₖ A[i, k] B[j, k]`. If `A` holds lanes and `C` does not, the lanes are summed."
function add_outer_product!(
    C::Panel,
    A::Panel{V},
    B::Panel{V},
    row_count,
    column_count,
    depth,
) where {V}
    rows_per_vector = rows_per_register(V)
    @inline function add_column_block(j, n)
        i = 0
        while i + (TILE_SIZE - 1) * rows_per_vector < row_count
            add_outer_tile!(C, A, B, i, j, row_count, depth, Val(TILE_SIZE), n)
            i += TILE_SIZE * rows_per_vector
        end
        for k in i:rows_per_vector:(row_count - 1)
            add_outer_tile!(C, A, B, k, j, row_count, depth, Val(1), n)
        end
    end
    tiled_count = column_count - column_count % TILE_SIZE
    for j in 0:TILE_SIZE:(tiled_count - 1)
        add_column_block(j, Val(TILE_SIZE))
    end
    for j in tiled_count:(column_count - 1)
        add_column_block(j, Val(1))
    end
    return nothing
end

@generated function add_outer_tile!(
    C,
    A::Panel{V},
    B,
    i,
    j,
    row_count,
    depth,
    ::Val{M},
    ::Val{N},
) where {V, M, N}
    return quote
        @inline
        Base.@nexprs $M r -> row_r = i + (r - 1) * rows_per_register(V)
        Base.@nexprs $N c -> Base.@nexprs $M r -> sum_r_c = zero(register_type(V))
        for k in 0:(depth - 1)
            Base.@nexprs $M r -> a_r = load_rows(V, A.data, A.offset + k * A.stride + row_r)
            Base.@nexprs $N c -> begin
                b = @inbounds B.data[B.offset + k * B.stride + j + c]
                Base.@nexprs $M r -> sum_r_c = madd(a_r, b, sum_r_c)
            end
        end
        Base.@nexprs $N c -> begin
            column = C.offset + (j + c - 1) * C.stride
            Base.@nexprs $M r -> accumulate_rows!(
                V,
                C.data,
                column + row_r,
                sum_r_c,
                row_count - row_r,
            )
        end
    end
end

@inline accumulate_rows!(::Type, C, offset, value, _) = add!(C, offset + 1, value)
@inline function accumulate_rows!(::Type{T}, C, offset, value::V, row_count) where {T <: Float, V}
    previous = load_rows(T, C, offset)
    store_rows!(
        C,
        ifless(gather(identity, V), convert(V, row_count + 1), previous + value, previous),
        offset,
    )
end

"`C[i] += value`, summed over lanes if `C` holds none."
@inline add!(C::Array{V}, i, value::V) where {V} = @inbounds C[i] += value
@inline add!(C::Array{T}, i, value::Lanes{T}) where {T} = @inbounds C[i] += sum_lanes(value)

"Apply `tanh` to `tape[offset .+ (1:row_count)]`."
function tanh!(tape::Matrix{V}, offset, row_count) where {V}
    for i in offset:rows_per_register(V):(offset + row_count - 1)
        store_rows!(tape, tanh(load_rows(V, tape, i)), i)
    end
end

"Multiply the cotangents at `cotangent_offset` by `1 - h²`, for the `tanh` values at `offset`."
function tanh_pullback!(tape::Matrix{V}, cotangent_offset, offset, row_count) where {V}
    for i in 0:rows_per_register(V):(row_count - 1)
        h, δ = load_rows(V, tape, offset + i), load_rows(V, tape, cotangent_offset + i)
        store_rows!(tape, madd(-h * h, δ, δ), cotangent_offset + i)
    end
end

"Copy `count` elements. For short ranges this loop is faster than a call of `copyto!`."
@inline function copy_short!(target, target_offset, source, source_offset, count)
    @inbounds for i in 1:count
        target[target_offset + i] = source[source_offset + i]
    end
end

"""
`out = x + h Σⱼ weights[offset + j] k[:, j]` over the first `count` columns. All come from
`allocate_buffer`.
"""
@inline function combine_stages!(out, x, h::V, weights, offset, k, count) where {V}
    rows_per_vector, row_count = rows_per_register(V), length(out)
    for i in 0:rows_per_vector:(row_count - 1)
        sum = zero(register_type(V))
        for j in 1:count
            sum = madd(
                @inbounds(weights[offset + j]),
                load_rows(V, k, i + (j - 1) * row_count),
                sum,
            )
        end
        store_rows!(out, madd(h, sum, load_rows(V, x, i)), i)
    end
end
