# Print the processor's peak in Float32 GFLOP/s: multiply-adds in registers, on every thread.

using CCNN: HAS_AVX512, lanes_type, madd, sum_lanes

# Twelve independent accumulators hide the latency, and leave registers for the two constants.
const ACCUMULATOR_COUNT = HAS_AVX512 ? 12 : 6
const ITERATION_COUNT = 50_000_000

function run_multiply_adds(a::V, b::V) where {V}
    sums = ntuple(k -> b * k, Val(ACCUMULATOR_COUNT))
    for _ in 1:ITERATION_COUNT
        sums = map(sum -> madd(a, sum, b), sums)
    end
    return sum_lanes(reduce(+, sums))
end

function measure_seconds()
    a, b = convert(lanes_type(Float32), rand()), convert(lanes_type(Float32), rand())
    return @elapsed foreach(
        wait,
        [Threads.@spawn(run_multiply_adds(a, b)) for _ in 1:Threads.nthreads()],
    )
end

println(
    2 *
        16 *
        ACCUMULATOR_COUNT *
        ITERATION_COUNT *
        Threads.nthreads() /
        minimum(_ -> measure_seconds(), 1:8) /
        1.0e9,
)
