# A message maps names to arrays, strings and nested messages. It is encoded as its entry count and
# then, for each entry: the name's length, the name, a type code, the number of dimensions, the
# dimensions in row-major order, and the data. Integers have 64 bits and native byte order.
# A C-ordered NumPy array therefore arrives with its dimensions reversed, without transposition.

const Message = Dict{String, Any}
const REAL, INTEGER, TEXT, MESSAGE = 0, 1, 2, 3

function read_message(io::IO)
    message = Message()
    for _ in 1:read(io, Int64)
        name = String(read!(io, Vector{UInt8}(undef, read(io, Int64))))
        code = read(io, Int64)
        shape = reverse!(read!(io, Vector{Int64}(undef, read(io, Int64))))
        count = prod(shape)
        message[name] = if code == TEXT
            String(read!(io, Vector{UInt8}(undef, count)))
        elseif code == MESSAGE
            read_message(io)
        elseif code == INTEGER
            reshape_values(read!(io, Vector{Int64}(undef, count)), shape)
        else
            reshape_values(read!(io, Vector{Float64}(undef, count)), shape)
        end
    end
    return message
end

function reshape_values(values, shape)
    isempty(shape) && return values[1]
    length(shape) == 1 && return values
    length(shape) == 2 && return reshape(values, shape[1], shape[2])
    return reshape(values, shape[1], shape[2], shape[3])
end

function write_message(io::IO, message::Message)
    write(io, Int64(length(message)))
    for (name, value) in message
        write(io, Int64(ncodeunits(name)), name)
        write_value(io, value)
    end
end

write_value(io, message::Message) = (write(io, Int64[MESSAGE, 0]); write_message(io, message))
write_value(io, text::String) = write(io, Int64[TEXT, 1, ncodeunits(text)], text)
write_value(io, value::Union{Float64, Int64, Array{Float64}, Array{Int64}}) = write(
    io,
    Int64[eltype(value) === Int64 ? INTEGER : REAL, ndims(value), reverse(size(value))...],
    value,
)

function encode(message::Message)
    io = IOBuffer(; sizehint = sum(value -> 128 + sizeof(value)::Int, values(message); init = 16))
    write_message(io, message)
    return take!(io)
end
