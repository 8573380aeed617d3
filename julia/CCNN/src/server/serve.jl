"Format an exception as one line, without a stack trace."
format_error(error::UnsupportedSettingError) = error.message
format_error(error::TaskFailedException) = format_error(error.task.exception)
format_error(error) = join(first(split(strip(sprint(showerror, error)), '\n'), 3), ' ')

get_error_code(error::UnsupportedSettingError) = error.code
get_error_code(::DeadlineExceededError) = "timeout"
get_error_code(_) = "internal_error"

"Return the encoded reply. Its `status` is \"ok\", or an error code with a `message`."
function respond(request::Message)
    reply = try
        setindex!(handle_request(request), "ok", "status")
    catch error
        Message("status" => get_error_code(error), "message" => format_error(error))
    end
    set_deadline!(Inf)
    return encode(reply)
end

"Respond to an in-process request, which Python passes as a view of its bytes."
respond(request::AbstractVector) = respond(read_message(IOBuffer(Vector{UInt8}(request))))

"Respond to requests until `input` ends. Each reply is preceded by its length in bytes."
function serve(input::IO, output::IO)
    write(output, 0x01)
    flush(output)
    while (poll_for_request(input); !eof(input))
        reply = respond(read_message(input))
        write(output, Int64(length(reply)), reply)
        flush(output)
    end
end

"Busy-wait for up to 0.2 ms before blocking, since a wake-up takes longer than a small request."
function poll_for_request(input::IOStream)
    pollfd = Ref((Base.cconvert(Cint, fd(input)), Cshort(1), Cshort(0))) # events = POLLIN
    deadline = time_ns() + 200_000
    while ccall(:poll, Cint, (Ptr{Cvoid}, Culong, Cint), pollfd, 1, 0) == 0 && time_ns() < deadline
        ccall(:sched_yield, Cint, ())
    end
end
poll_for_request(::IO) = nothing
