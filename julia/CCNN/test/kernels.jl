using CCNN: Panel, allocate_buffer, gather, lane, lanes_type, pad_row_count, lane_count

make_random_lanes(rng, V) = (values = randn(rng, 16); gather(l -> values[l], V))

@testset "tanh is accurate to rounding in $T" for T in (Float32, Float64)
    x = T[range(-25, 25; length = 4001); exp10.(range(-30, 0; length = 500)); Inf; -Inf]
    actual = [lane(tanh(convert(lanes_type(T), v)), 3) for v in x]
    exact = tanh.(big.(x))
    @test maximum(abs.(actual - exact) ./ eps.(T.(exact))) <= 3
    @test isnan(lane(tanh(convert(lanes_type(T), NaN)), 1))
end

@testset "products with $V" for (T, V) in (
        (Float64, Float64),
        (Float64, lanes_type(Float64)),
        (Float32, Float32),
        (Float32, lanes_type(Float32)),
    )
    rng = Xoshiro(0)
    for row_count in (1, 3, 8, 15, 37, 150), column_count in (1, 6)
        weights = allocate_buffer(T, pad_row_count(T, row_count), column_count)
        weights[1:row_count, 1:column_count] = randn(rng, row_count, column_count)
        tape = map(_ -> make_random_lanes(rng, V), allocate_buffer(V, 200, 5))
        before = lane.(tape, lane_count(V))
        CCNN.multiply!(tape, 10, weights, row_count, 2, column_count, true)
        after = lane.(tape, lane_count(V))
        product = weights[1:row_count, 1:column_count] * before[2 .+ (1:column_count)]
        @test after[10 .+ (1:row_count)] ≈ before[10 .+ (1:row_count)] + product

        sums = fill!(allocate_buffer(T, row_count + 1, column_count), 1)
        CCNN.add_outer_product!(
            Panel(sums),
            Panel(tape, 3),
            Panel(tape, 170),
            row_count,
            column_count,
            5,
        )
        expected = sum(1:lane_count(V)) do l
            lane.(tape[3 .+ (1:row_count), 1:5], l) * lane.(tape[170 .+ (1:column_count), 1:5], l)'
        end
        @test sums[1:row_count, 1:column_count] ≈ 1 .+ expected
        @test all(==(1), sums[end, :]) && all(==(1), sums[:, (column_count + 1):end])
    end
end

@testset "pivoting is per lane" begin
    matrices = [l == 2 ? [0.0 1 0; 0 0 2; 3 0 0] : randn(Xoshiro(l), 3, 3) for l in 1:8]
    M = [
        gather(l -> j > 3 ? i + 3 == j : matrices[l][i, j], lanes_type(Float64))
        for i in 1:3, j in 1:6
    ]
    CCNN.eliminate!(M)
    @test all(l -> lane.(M[:, 4:6], l) ≈ inv(matrices[l]), 1:8)
end

@testset "approximate log2 and exp2" begin
    powers = -70:0.01:70
    @test maximum(y -> abs(CCNN.approximate_log2(exp2(y)) - y), powers) < 0.05
    @test maximum(y -> abs(CCNN.approximate_exp2(y) / exp2(y) - 1), powers) < 0.04
end
