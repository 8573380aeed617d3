@testset "a missing key is an error" for key in ("duration", "level_count", "network_key")
    message = delete!(CCNN.make_sample_system("neural"), key)
    @test_throws KeyError CCNN.read_system(Float64, message)
end

@testset "the parameter layout is checked" begin
    message = CCNN.make_sample_system("tdnn")
    read_with(blocks) = CCNN.read_system(Float64, setindex!(message, blocks, "parameter_blocks"))
    # The columns are the linear part, the hidden layer and the output layer.
    @test read_with([0 4 12; 4 4 2; 1 2 1]) isa CCNN.TDNN
    swapped, transposed = [8 0 12; 4 4 2; 1 2 1], [0 4 12; 4 2 2; 1 4 1]
    for blocks in (swapped, transposed, [0 4 12 14; 4 4 2 1; 1 2 1 1])
        @test_throws "parameter layout mismatch" read_with(blocks)
    end
end
