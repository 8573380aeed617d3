# Online prediction in constant memory. Each sample solves a grid of one interval, so all
# integrators of both engines apply.

"A solver for one interval at a time, with the state `x`."
struct IntervalSolver{W}
    worker::W
    x::Vector{Float64}
    dt::Float64
end

function IntervalSolver(system, integrator, dt)
    (; state_count, input_count, output_count) = sizes(system)
    grid = Grid(zeros(2), zeros(4, input_count, 2), zeros(output_count, 2), ones(output_count))
    x = zeros(state_count)
    # The segment's context aliases `x`.
    segments = Segments([1], [1], [2], reshape(x, :, 1), false)
    return IntervalSolver(
        create_worker(integrator, assign_segments!(Batch{Float64}(system, grid), segments, [1])),
        x,
        dt,
    )
end

"The polynomials of the inputs over the next interval."
get_input_polynomials(solver::IntervalSolver) = get_batch(solver.worker).grid.inputs

function advance!(solver::IntervalSolver, from, to)
    t = get_batch(solver.worker).grid.t
    t[1], t[2] = from, to
    visit_nodes!(x -> copy_short!(solver.x, 0, x, 0, length(x)), solver.worker, solver.dt)
end

"The last four samples of one signal, newest first."
struct RecentSamples
    t::NTuple{4, Float64}
    values::NTuple{4, Float64}
end

RecentSamples() = RecentSamples((NaN, NaN, NaN, NaN), (NaN, NaN, NaN, NaN))
RecentSamples(previous::RecentSamples, t, value) = RecentSamples(
    (t, Base.front(previous.t)...),
    (value, Base.front(previous.values)...),
)

"""
Return the polynomial between the last two samples: constant (degree 0), linear, or the cubic
through all four if they are about evenly spaced. Degree -1 is the hold "next". Degree 4 is the
cubic, but constant at a step between constant samples. This must match the Python package's
interpolation.
"""
function interpolate_last_interval(recent::RecentSamples, degree)
    (; t, values) = recent
    degree == -1 && return (values[1], 0.0, 0.0, 0.0)
    is_step = degree == 4 && count(Base.front(values) .== Base.tail(values)) >= 2
    (degree == 0 || is_step) && return (values[2], 0.0, 0.0, 0.0)
    lengths, difference = Base.front(t) .- Base.tail(t), values[1] - values[2]
    degree >= 3 && max(lengths...) <= 2.5min(lengths...) || return (values[2], difference, 0.0, 0.0)
    slopes = (Base.front(values) .- Base.tail(values)) ./ lengths
    second = ((slopes[1] - slopes[2]) / (t[1] - t[3]), (slopes[2] - slopes[3]) / (t[2] - t[4]))
    third = (second[1] - second[2]) / (t[1] - t[4])
    a, b = lengths[1]^2 * (second[1] + third * lengths[2]), lengths[1]^3 * third
    return (values[2], difference - a, a - b, b)
end

const MEMORY_INTEGRATOR = RungeKutta{Float64}(TABLEAUS["Tsit5"], 0, 0, 0)
const MAX_BACKLOG_LENGTH = 4096

"""
One signal's measured memory at each level. It is needed only when an output is observed, so
intervals are queued in `backlog`, and those whose effect has decayed are never integrated.
"""
mutable struct SignalHistory
    const solver::IntervalSolver{StepperWorker{Float64, Float64, TransportSystem{Float64}}}
    const order::Int
    const windows::Vector{Float64}
    const backlog::Vector{NTuple{6, Float64}}
    recent::RecentSamples
end

function SignalHistory(order, windows, dt)
    solver = IntervalSolver(TransportSystem{Float64}(1, order, windows), MEMORY_INTEGRATOR, dt)
    return SignalHistory(solver, order, windows, NTuple{6, Float64}[], RecentSamples())
end

"Append a sample, and return the polynomial of the interval that ends at it."
function push_sample!(history::SignalHistory, t, value, degree)
    first = isnan(history.recent.t[1])
    history.recent = RecentSamples(history.recent, t, value)
    if first
        history.solver.x[1:history.order:end] .= value
        return (value, 0.0, 0.0, 0.0)
    end
    polynomial = interpolate_last_interval(history.recent, degree)
    push!(history.backlog, (history.recent.t[2], t, polynomial...))
    length(history.backlog) >= MAX_BACKLOG_LENGTH && trim_backlog!(history)
    return polynomial
end

"Remove at least half of the backlog. An input's effect decays to rounding within 40 windows."
function trim_backlog!(history::SignalHistory)
    horizon = history.recent.t[1] - 40 * last(history.windows)
    expired_count = count(polynomial -> polynomial[2] < horizon, history.backlog)
    expired_count >= MAX_BACKLOG_LENGTH ÷ 2 ?
        deleteat!(history.backlog, 1:expired_count) :
        flush_backlog!(history)
end

function integrate_interval!(history::SignalHistory, (from, to, polynomial...))
    for d in 1:4
        get_input_polynomials(history.solver)[d] = polynomial[d]
    end
    advance!(history.solver, from, to)
end

flush_backlog!(history::SignalHistory) = (
    foreach(polynomial -> integrate_interval!(history, polynomial), history.backlog);
    empty!(history.backlog)
)

"Write the memory at time `t` into `context`, with levels `stride` apart. The last sample is held."
function write_memory_context!(context, history::SignalHistory, t, offset, stride)
    flush_backlog!(history)
    x, last_time = history.solver.x, history.recent.t[1]
    saved = last_time < t ? copy(x) : nothing
    saved === nothing ||
        integrate_interval!(history, (last_time, t, history.recent.values[1], 0.0, 0.0, 0.0))
    for l in eachindex(history.windows)
        copy_short!(context, offset + (l - 1) * stride, x, (l - 1) * history.order, history.order)
    end
    saved === nothing || copyto!(x, saved)
end

"""
A neural model that is simulated between observations, and reinitialised from the measured history
at each one. `histories`, `offsets` and `scales` list the outputs and then the inputs. `degrees`
encodes the inputs' holds, and `inputs` has their last sample.
"""
mutable struct Stream{S, W}
    const system::S
    const integrator::AbstractIntegrator
    const solver::IntervalSolver{W}
    const histories::Vector{SignalHistory}
    const degrees::Vector{Int}
    const offsets::Vector{Float64}
    const scales::Vector{Float64}
    const inputs::Vector{Float64}
    t::Float64
    has_state::Bool
end

function Stream(system, integrator, histories, degrees, offsets, scales, dt)
    return Stream(
        system,
        integrator,
        IntervalSolver(system, integrator, dt),
        histories,
        degrees,
        offsets,
        scales,
        zeros(length(degrees)),
        NaN,
        false,
    )
end

function set_state!(stream::Stream, x)
    length(x) == length(stream.solver.x) ||
        throw(DimensionMismatch("expected $(length(stream.solver.x)) states, got $(length(x))"))
    copyto!(stream.solver.x, x)
    stream.has_state = true
end

"Copy the stream for a simulation without observations, which leaves the original unchanged."
function copy_for_forecast(stream::Stream)
    histories = map(stream.histories) do history
        history_copy = SignalHistory(history.order, history.windows, history.solver.dt)
        history_copy.recent = history.recent
        history_copy
    end
    stream_copy = Stream(
        stream.system,
        stream.integrator,
        histories,
        stream.degrees,
        stream.offsets,
        stream.scales,
        stream.solver.dt,
    )
    stream_copy.t, stream_copy.has_state = stream.t, stream.has_state
    copyto!(stream_copy.solver.x, stream.solver.x)
    return stream_copy
end

"Process the columns `[t; y; u]` of `rows`. Each prediction is stored before its `y` is used."
function push_rows!(predictions, member, stream::Stream, rows)
    (; solver, histories, offsets, scales) = stream
    output_count = size(predictions, 1)
    input_polynomials = get_input_polynomials(solver)
    batch = get_batch(solver.worker)
    scaled(c, k) = (rows[1 + c, k] - offsets[c]) / scales[c]
    for k in axes(rows, 2)
        t = rows[1, k]
        for (c, degree) in enumerate(stream.degrees)
            polynomial = push_sample!(
                histories[output_count + c],
                t,
                scaled(output_count + c, k),
                degree,
            )
            for d in 1:4
                input_polynomials[d, c, 1] = polynomial[d]
            end
        end
        stream.has_state && !isnan(stream.t) && advance!(solver, stream.t, t)
        stream.t = t
        for c in eachindex(stream.degrees)
            stream.inputs[c] = scaled(output_count + c, k)
        end
        y, observed = batch.y, false
        observe!(y, stream.system, solver.x, stream.inputs, t, batch.tape)
        for c in 1:output_count
            predictions[c, k, member] = stream.has_state ? offsets[c] + scales[c] * y[c] : NaN
            isnan(rows[1 + c, k]) && continue
            push_sample!(histories[c], t, scaled(c, k), 3)
            observed = true
        end
        observed && restart!(stream)
    end
end

"Set the state from the measured history. An output without observations is set to its mean."
function restart!(stream::Stream)
    (; system, histories) = stream
    batch, output_count = get_batch(stream.solver.worker), sizes(system).output_count
    for (c, history) in enumerate(histories)
        c <= output_count &&
            (batch.context[c] = isnan(history.recent.t[1]) ? 0 : history.recent.values[1])
        write_memory_context!(
            batch.context,
            history,
            stream.t,
            output_count + (c - 1) * history.order,
            length(histories) * history.order,
        )
    end
    count = system.readout === nothing ? 0 : feedthrough_count(system, system.readout)
    copy_short!(batch.context, length(batch.context) - count, stream.inputs, 0, count)
    initial_state!(stream.solver.x, system, batch.context, batch.tape)
    stream.has_state = true
end
