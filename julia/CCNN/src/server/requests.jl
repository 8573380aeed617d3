# Constructors from the messages that pyccnn/engines/messages.py declares. Every key is required.
# Indices are 0-based in messages.

"Julia objects that a user passed to the SciML engine, such as a solver or a network."
const OBJECTS = Dict{Int, Any}()

read_indices(message, key) = (message[key]::Vector{Int}) .+ 1
read_flag(message, key) = message[key]::Int == 1

"Construct the system that `message` describes, and check its parameter layout against Python's."
function read_system(::Type{T}, message::Message) where {T}
    system = read_system(Val(Symbol(message["kind"]::String)), T, message)::System
    check_parameter_layout(
        get_parameter_blocks(system)::Vector{ParameterBlock},
        (sizes(system)::Sizes).parameter_count,
        message["parameter_blocks"]::Matrix{Int},
    )
    return system
end

"Require that each nonempty block is a column of `expected`, and that the totals are equal."
function check_parameter_layout(blocks, parameter_count, expected)
    expected_blocks = ParameterBlock[(c[1], c[2], c[3]) for c in eachcol(expected)]
    for block in blocks
        block[2] * block[3] == 0 ||
            block in expected_blocks ||
            error("parameter layout mismatch: Julia's block $block is not in $expected_blocks")
    end
    expected_count = sum(block -> block[2] * block[3], expected_blocks; init = 0)
    parameter_count == expected_count ||
        error("parameter layout mismatch: $parameter_count in Julia, $expected_count in Python")
end

read_system(::Val{:transport}, ::Type{T}, message) where {T} = TransportSystem{T}(
    message["input_count"]::Int,
    message["order"]::Int,
    message["windows"]::Vector{Float64},
)

function read_system(::Val{:neural}, ::Type{T}, message) where {T}
    network_key = message["network_key"]::Int
    return NeuralSystem{T}(;
        output_count = message["output_count"]::Int,
        input_count = message["input_count"]::Int,
        hidden_count = message["hidden_count"]::Int,
        widths = message["widths"]::Vector{Int},
        order = message["order"]::Int,
        window = message["window"]::Float64,
        rate = message["rate"]::Float64,
        output_memory = read_flag(message, "output_memory"),
        input_memory = read_flag(message, "input_memory"),
        level_count = message["level_count"]::Int,
        degree = message["degree"]::Int,
        duration = message["duration"]::Float64,
        learn_window = read_flag(message, "learn_window"),
        readout_width = message["readout_width"]::Int,
        feedthrough = read_flag(message, "feedthrough"),
        field = network_key == 0 ? Block{T} : create_lux_block_constructor(T, OBJECTS[network_key]),
    )
end

read_system(::Val{:latent}, ::Type{T}, message) where {T} = LatentSystem{T}(
    read_system(Val(:neural), T, message["dynamics"]::Message);
    channel_count = message["channel_count"]::Int,
    decoder_widths = message["decoder_widths"]::Vector{Int},
    log_std_range = message["log_std_range"]::Float64,
    unit_count = message["unit_count"]::Int,
    has_flow = read_flag(message, "has_flow"),
    rate = message["rate"]::Float64,
    span = message["span"]::Float64,
)

read_system(::Val{:tdnn}, ::Type{T}, message) where {T} = TDNN{T}(;
    output_count = message["output_count"]::Int,
    input_count = message["input_count"]::Int,
    output_lags = message["output_lags"]::Int,
    input_lags = message["input_lags"]::Int,
    widths = message["widths"]::Vector{Int},
)

read_system(::Val{:wavenet}, ::Type{T}, message) where {T} = WaveNet{T}(;
    output_count = message["output_count"]::Int,
    input_count = message["input_count"]::Int,
    filters = message["filters"]::Int,
    kernel_size = message["kernel_size"]::Int,
    dilations = message["dilations"]::Vector{Int},
    gated = read_flag(message, "gated"),
    residual = read_flag(message, "residual"),
    skip = read_flag(message, "skip"),
    head = message["head"]::Vector{Int},
    quantiles = message["quantiles"]::Vector{Float64},
    teacher_forcing = read_flag(message, "teacher_forcing"),
)

function read_program(::Type{T}, message::Message, argument_count, parameter_count) where {T}
    operands, numbers = read_indices(message, "operands"), message["numbers"]::Vector{Float64}
    offsets = message["offsets"]::Matrix{Int}
    steps = map(enumerate(split(message["operations"]::String))) do (k, operation)
        get_range(row) = (offsets[row, k] + 1):offsets[row, k + 1]
        (Symbol(operation), operands[get_range(1)], Vector{T}(numbers[get_range(2)]))
    end
    return Program{T}(steps, read_indices(message, "results"), argument_count, parameter_count)
end

function read_system(::Val{:equations}, ::Type{T}, message) where {T}
    state_count, input_count = message["state_count"]::Int, message["input_count"]::Int
    context_size, parameter_count = message["context_size"]::Int, message["parameter_count"]::Int
    argument_count = state_count + input_count + 1
    initial = read_program(T, message["initial_program"], context_size, parameter_count)
    rhs = read_program(T, message["rhs_program"], argument_count, parameter_count)
    output = read_program(T, message["output_program"], argument_count, parameter_count)
    peak_ratios = message["peak_ratios"]::Vector{Float64}
    check_program(length(initial.results) == length(rhs.results) == state_count)
    check_program(length(peak_ratios) in (0, state_count))
    dimensions = Sizes(;
        state_count,
        input_count,
        output_count = length(output.results),
        context_size,
        parameter_count,
        tape_height = max(tape_height(rhs), tape_height(output)),
    )
    return EquationSystem{T}(
        dimensions,
        initial,
        rhs,
        output,
        message["measured_count"]::Int,
        zeros(T, parameter_count),
        peak_ratios,
        message["step_budget"]::Int,
    )
end

function read_integrator(system::System{T}, message) where {T}
    message["engine"] == "sciml" && return create_sciml_integrator(system, message)
    return RungeKutta{T}(
        Tableau{T}(TABLEAUS[message["name"]]),
        message["abstol"]::Float64,
        message["reltol"]::Float64,
        message["maxiters"]::Int,
    )
end
read_integrator(::TDNN, _) = Recurrence()
read_integrator(::WaveNet, _) = FeedForward()

read_segments(message) = Segments(
    read_indices(message, "first"),
    read_indices(message, "scored"),
    read_indices(message, "last"),
    message["contexts"],
    read_flag(message, "encoded"),
)

"Construct the object that an `open_problem`, `open_stream` or `open_function` request describes."
function open_object(::Val{:open_problem}, request)
    T = request["precision"] == "float32" ? Float32 : Float64
    system, grid = read_system(T, request["system"]), request["grid"]::Message
    return Problem(
        system,
        Grid(grid["t"], grid["inputs"], grid["targets"], grid["weights"]),
        read_integrator(system, request["integrator"]),
        read_segments(request["segments"]::Message),
    )
end

function open_object(::Val{:open_stream}, request)
    message = request["stream"]::Message
    system = read_system(Float64, message["system"])
    load_parameters!(system, message["parameters"]::Vector{Float64})
    order, memory_dt = message["system"]["order"]::Int, message["memory_dt"]::Float64
    windows = message["windows"]::Matrix{Float64}
    stream = Stream(
        system,
        read_integrator(system, request["integrator"]),
        [SignalHistory(order, windows[c, :], memory_dt) for c in axes(windows, 1)],
        message["degrees"]::Vector{Int},
        message["offsets"]::Vector{Float64},
        message["scales"]::Vector{Float64},
        message["dt"]::Float64,
    )
    initial_state = message["initial_state"]::Vector{Float64}
    isempty(initial_state) || set_state!(stream, initial_state)
    return stream
end
