# One handler for each operation on an open object. Both engines use them.

"The open problems, streams and functions, by the `id` that Python assigned."
const OPEN_OBJECTS = Dict{Int, Any}()

function handle_request(request::Message)
    operation, id = request["operation"]::String, request["id"]::Int
    set_deadline!(request["timeout_seconds"]::Float64)
    if startswith(operation, "open_")
        OPEN_OBJECTS[id] = open_object(Val(Symbol(operation)), request)
    elseif operation == "close"
        delete!(OPEN_OBJECTS, id)
    else
        return handle_request(Val(Symbol(operation)), OPEN_OBJECTS[id], request)::Message
    end
    return Message()
end

read_parameters!(problem, request) = load_parameters!(
    problem,
    request["parameters"]::Vector{Float64},
)

"Load the request's parameters, and return the leading arguments of a solve."
function read_solve_arguments!(problem, request)
    read_parameters!(problem, request)
    return problem, read_indices(request, "subset"), request["dt"]::Float64
end

function handle_request(::Val{:set_segments}, problem::Problem, request)
    set_segments!(problem, read_segments(request["segments"]::Message))
    return Message()
end

function handle_request(::Val{:set_dense_output}, problem::Problem, request)
    set_dense_output!(problem, read_flag(request, "allowed"))
    return Message("dense_output" => Int(problem.dense_output))
end

function handle_request(::Val{:linearize}, problem::Problem, request)
    read_parameters!(problem, request)
    dx, J = linearize(problem.system, request["x"], request["u"], request["t"])
    return Message("value" => dx, "jacobian" => permutedims(J))
end

function handle_request(::Val{:linearize_outputs}, problem::Problem, request)
    read_parameters!(problem, request)
    y, J = linearize_outputs(problem.system, request["x"], request["u"], request["t"])
    return Message("value" => y, "jacobian" => permutedims(J))
end

function handle_request(::Val{:simulate}, problem::Problem, request)
    arguments = read_solve_arguments!(problem, request)
    (; outputs, states, step_limited) = simulate(
        arguments...,
        read_indices(request, "save_indices"),
    )
    return Message("outputs" => outputs, "states" => states, "step_limited" => step_limited)
end

function handle_request(::Val{:compute_loss}, problem::Problem, request)
    return Message("loss" => compute_loss(read_solve_arguments!(problem, request)...))
end

function handle_request(::Val{:compute_loss_gradient}, problem::Problem, request)
    loss, gradient = compute_loss_gradient(read_solve_arguments!(problem, request)...)
    return Message("loss" => loss, "gradient" => gradient)
end

function handle_request(::Val{:compute_normal_equations}, problem::Problem, request)
    loss, Jᵀr, JᵀJ = compute_normal_equations(read_solve_arguments!(problem, request)...)
    return Message("loss" => loss, "half_gradient" => Jᵀr, "gram" => JᵀJ)
end

function handle_request(::Val{:compute_segment_grams}, problem::Problem, request)
    arguments = read_solve_arguments!(problem, request)
    return Message("grams" => compute_segment_grams(arguments..., request["trailing_count"]::Int))
end

function handle_request(::Val{:generate}, problem::Problem, request)
    read_parameters!(problem, request)
    forecast = generate(problem, request["block_size"]::Int, request["ranks"]::Matrix{Float64})
    return Message("outputs" => forecast.outputs, "quantiles" => forecast.quantiles)
end

function handle_request(::Val{:push}, stream::Stream, request)
    rows, update_state = request["rows"]::Matrix{Float64}, read_flag(request, "update_state")
    members = Stream[OPEN_OBJECTS[id] for id in request["member_ids"]::Vector{Int}]
    y = Array{Float64}(undef, sizes(stream.system).output_count, size(rows, 2), length(members))
    for (m, member) in enumerate(members)
        push_rows!(y, m, update_state ? member : copy_for_forecast(member), rows)
    end
    return Message("outputs" => y)
end
