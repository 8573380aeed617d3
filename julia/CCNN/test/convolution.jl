using CCNN:
    Convolution,
    Panel,
    SignalView,
    allocate_buffer,
    lane,
    lanes_type,
    time_offset,
    lane_count

make_test_array(rate, shape...) = reshape([sin(rate * n^2) for n in 1:prod(shape)], shape)

# Each case is its settings, the outputs, and the cotangents of the inputs and of the parameters.
cases = Iterators.partition(split.(readlines(joinpath(@__DIR__, "conv1d.txt"))[2:end]), 4)

@testset "$(case[1]) in $T matches PyTorch's Conv1d" for case in cases, T in (Float32, Float64)
    padding, (kernel_size, dilation) = Symbol(case[1][1]), parse.(Int, case[1][2:3])
    expected = [parse.(Float64, line) for line in case[2:4]]
    layer = Convolution{T}(2, 3, 0; kernel_size, dilation, padding)
    CCNN.load_parameters!(layer, [make_test_array(0.3, 3); make_test_array(0.7, 6kernel_size)])
    V, extent = lanes_type(T), 1:9
    times = CCNN.output_times(layer, extent)
    x, x̄, y, ȳ = SignalView(1, 2), SignalView(50, 2), SignalView(100, 3), SignalView(150, 3)
    tape = fill!(allocate_buffer(V, 200, 1), NaN)
    g = allocate_buffer(T, CCNN.count_parameters(layer), 1)
    indices(signal_view, times) = [
        time_offset(signal_view, t) + i
        for t in times
        for i in 1:signal_view.channel_count
    ]
    tape[1] = 1
    tape[indices(x, extent)] = make_test_array(1.1, 18)
    tape[indices(ȳ, times)] = make_test_array(1.9, 3length(times))
    CCNN.forward!(layer, tape, y, x, times, extent, false)
    CCNN.pullback!(layer, tape, x̄, ȳ, times, extent, false)
    CCNN.gradient!(Panel(g), layer, tape, ȳ, x, times, extent)
    rtol = T === Float32 ? 1.0e-6 : 1.0e-12
    @test lane.(tape[indices(y, times)], 2) ≈ expected[1] rtol = rtol
    @test lane.(tape[indices(x̄, extent)], 2) ≈ expected[2] rtol = rtol
    @test g[:, 1] / lane_count(V) ≈ expected[3] rtol = rtol
end

@test_throws ArgumentError Convolution{Float32}(1, 1, 0; padding = :full)
