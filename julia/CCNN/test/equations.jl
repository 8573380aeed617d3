using CCNN: FUNCTIONS, Program, allocate_buffer, forward!, tape_height, lane, lanes_type, pullback!

@testset "$name and its derivatives" for name in keys(FUNCTIONS)
    operands = name in (:power, :arctan2) ? [1, 2] : [1]
    program = Program{Float64}([(name, operands, Float64[])], [3], 2, 0)
    function evaluate(::Type{V}, arguments) where {V}
        tape, y = copyto!(allocate_buffer(V, tape_height(program), 1), arguments), zeros(V, 1)
        forward!(y, program, Float64[], tape, 1)
        return lane.([y; pullback!(program, [one(V)], tape, 1)[1:2]], 1)
    end
    point = [0.3, 1.7]
    renamed = get((power = ^, arctan2 = atan, arcsin = asin, arctan = atan), name, nothing)
    f(x) = (renamed === nothing ? getfield(Base, name) : renamed)(x[operands]...)
    @test evaluate(Float64, point) ≈ [f(point); central_differences(f, point)] atol = 1.0e-8
    @test evaluate(lanes_type(Float64), point) == evaluate(Float64, point)
    for outside in (-2.0, Inf, NaN)
        @test all(isfinite, evaluate(Float64, [outside, 1.7])[2:3])
    end
end

@testset "a malformed program throws" for steps in (
        [(:evaluate, [1], Float64[])],
        [(:add, [1], Float64[])],
        [(:add, [1, 3], Float64[])],
        [(:parameter, Int[], [2.0])],
        [(:lookup, [1], [1.0, 2.0])],
        [(:network, [1], [0.0, 1.0, 4.0])],
        [(:transport, [1, 2], [1.0, 2.0])],
        [],
    )
    @test_throws ArgumentError Program{Float64}(steps, [3], 2, 2)
end

@testset "the output Jacobian includes the inputs" begin
    # The registers are [x; u; t], and the outputs are x u and sin(u).
    program = CCNN.Message(
        "operations" => "multiply sin",
        "operands" => [0, 1, 1],
        "numbers" => Float64[],
        "offsets" => [0 2 3; 0 0 0],
        "results" => [3, 4],
    )
    message = CCNN.make_sample_system("equations", "output_program" => program)
    y, J = CCNN.linearize_outputs(CCNN.read_system(Float64, message), [0.7], [-1.3], 0.0)
    @test y ≈ [0.7 * -1.3, sin(-1.3)]
    @test J ≈ [-1.3 0.7; 0 cos(-1.3)]
end
