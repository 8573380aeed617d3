"The `time_ns()` at which the current request times out. An engine handles one request at a time."
const DEADLINE = Ref(typemax(UInt64))

struct DeadlineExceededError <: Exception end

function set_deadline!(timeout_seconds)
    unlimited = timeout_seconds > 1.0e9
    DEADLINE[] = unlimited ? typemax(UInt64) : time_ns() + round(UInt64, 1.0e9 * timeout_seconds)
end

function check_deadline()
    DEADLINE[] < typemax(UInt64) && time_ns() > DEADLINE[] && throw(DeadlineExceededError())
    return nothing
end
