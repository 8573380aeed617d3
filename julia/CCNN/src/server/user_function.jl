"An input function that the user wrote in Julia. No other request evaluates text as code."
struct UserFunction
    f::Any
end

"Each source text is evaluated once, so a closure over random numbers or a file keeps its values."
const USER_FUNCTIONS = Dict{String, UserFunction}()

# User code prints to standard error, since standard output may be the reply pipe.
function open_object(::Val{:open_function}, request)
    code = request["code"]::String
    return get!(USER_FUNCTIONS, code) do
        redirect_stdout(stderr) do
            UserFunction(include_string(Module(), code, "JuliaFunction"))
        end
    end
end

function handle_request(::Val{:evaluate}, user_function::UserFunction, request)
    times, values, channel_count = request["t"]::Vector{Float64}, Float64[], 0
    redirect_stdout(stderr) do
        for t in times
            # The function was defined in a later world age than the request loop.
            value = Base.invokelatest(user_function.f, t)
            channel_count = length(value)
            value isa Float64 ? push!(values, value) : append!(values, value)
        end
    end
    return Message("values" => reshape(values, channel_count, length(times)))
end
