# Small requests of every kind, which run during precompilation so that no call compiles later.

"A `system` message of the given `kind`, with the fields of every kind, updated by `overrides`."
function make_sample_system(kind, overrides::Pair...)
    program = Message( # dx/dt = p u
        "operations" => "parameter multiply",
        "operands" => [3, 1],
        "numbers" => [0.0],
        "offsets" => [0 0 2; 0 1 1],
        "results" => [4],
    )
    message = Message("kind" => kind, "dilations" => [1], "quantiles" => [0.5], "windows" => [4.0])
    for (value, keys) in (
            0 => "hidden_count degree learn_window readout_width network_key step_budget",
            0 => "feedthrough",
            1 => "output_count input_count order output_memory input_memory level_count",
            1 => "channel_count has_flow output_lags input_lags gated residual skip",
            1 => "teacher_forcing state_count parameter_count measured_count",
            2 => "unit_count filters kernel_size",
            3 => "context_size",
            1.0 => "rate duration log_std_range",
            4.0 => "window span",
            [2] => "widths decoder_widths head",
            [1.0e-6] => "peak_ratios",
            program => "initial_program rhs_program output_program",
        ), key in split(keys)
        message[key] = value
    end
    merge!(message, Message(overrides...))
    message["dynamics"] = copy(message)
    blocks = get_parameter_blocks(read_system(Val(Symbol(kind)), Float64, message))
    message["parameter_blocks"] = kind == "equations" ?
        [0; 1; 1;;] :
        Int[block[i] for i in 1:3, block in blocks]
    return message
end

make_sample_integrator(overrides::Pair...) = Message(
    "engine" => "embedded",
    "name" => "Tsit5",
    "abstol" => 0.0,
    "reltol" => 0.0,
    "maxiters" => 100,
    overrides...,
)

function send_sample_request(operation, fields)
    request = merge(fields, Message("operation" => operation, "id" => 0, "timeout_seconds" => Inf))
    reply = read_message(IOBuffer(respond(encode(request))))
    reply["status"] == "ok" || error(reply["message"])
end

"Open `system` with `count` segments, and run `operations` on it."
function run_precompile_workload(system, integrator, precision, count, operations)
    dimensions = sizes(read_system(Float64, system))
    (; input_count, output_count, state_count, context_size, parameter_count) = dimensions
    encoded = !(system["kind"] in ("tdnn", "wavenet"))
    request = Message(
        "precision" => precision,
        "system" => system,
        "integrator" => integrator,
        "grid" => Message(
            "t" => [0.0, 1.0, 2.0],
            "inputs" => ones(1, input_count, 3),
            "targets" => ones(output_count, 3),
            "weights" => ones(output_count),
        ),
        "segments" => Message(
            "first" => fill(0, count),
            "scored" => fill(0, count),
            "last" => fill(2, count),
            "contexts" => ones(encoded ? context_size : state_count, count),
            "encoded" => Int(encoded),
        ),
        "parameters" => fill(0.1, parameter_count),
        "subset" => collect(0:(count - 1)),
        "dt" => 1.0,
        "save_indices" => [0],
        "trailing_count" => 1,
        "allowed" => 1,
        "x" => ones(state_count),
        "u" => ones(input_count),
        "t" => 0.0,
        "block_size" => 1,
        "ranks" => ones(1, 3count),
    )
    for operation in ["open_problem"; "set_dense_output"; operations; "set_segments"; "close"]
        send_sample_request(operation, request)
    end
end

function run_stream_workload()
    stream = Message(
        "system" => make_sample_system("neural"),
        "parameters" => fill(0.1, 21),
        "windows" => fill(4.0, 2, 1),
        "degrees" => [1],
        "offsets" => [0.0, 0.0],
        "scales" => [1.0, 1.0],
        "dt" => 1.0,
        "memory_dt" => 1.0,
        "initial_state" => ones(3),
    )
    request = Message("stream" => stream, "integrator" => make_sample_integrator())
    send_sample_request("open_stream", request)
    request = Message("rows" => [0.0 1 2; 1 1 NaN; 1 1 1], "member_ids" => [0])
    for update_state in (0, 1)
        send_sample_request("push", setindex!(request, update_state, "update_state"))
    end
    send_sample_request("close", request)
end

const SAMPLE_OPERATIONS = [
    "simulate",
    "compute_loss",
    "compute_loss_gradient",
    "compute_normal_equations",
    "linearize",
    "linearize_outputs",
]

if ccall(:jl_generating_output, Cint, ()) == 1
    let fixed = make_sample_integrator(), all = SAMPLE_OPERATIONS
        adaptive = make_sample_integrator("abstol" => 1.0e-6, "reltol" => 1.0e-6)
        both, double = ("float64", "float32"), ("float64",)
        for (system, integrator, precisions, operations) in (
                (make_sample_system("neural"), fixed, both, all),
                (make_sample_system("neural", "input_count" => 0), adaptive, both, all[1:4]),
                (make_sample_system("latent"), fixed, both, all[1:3]),
                (make_sample_system("tdnn"), fixed, both, all[1:4]),
                (make_sample_system("wavenet"), fixed, both, [all[2:3]; "generate"]),
                (make_sample_system("equations"), adaptive, double, [all; "compute_segment_grams"]),
                (make_sample_system("transport"), fixed, double, all[1:1]),
            ), precision in precisions, count in (1, 20)
            run_precompile_workload(system, integrator, precision, count, operations)
        end
    end
    run_stream_workload()
    precompile(open_object, (Val{:open_function}, Message))
    precompile(handle_request, (Val{:evaluate}, UserFunction, Message))
    precompile(serve, (IOStream, IOStream))
end
