"""
One record's ODE in the user's units, for external solvers and callbacks. At a node the input is
that of the preceding interval, which is SciML's convention for a discontinuity.
"""
struct UserUnitsODE{S}
    ode::BatchODE{Float64, S}
    times::Vector{Float64}
    offsets::Vector{Float64}
    scales::Vector{Float64}
    loaded_parameters::Vector{Float64}
end

"Evaluate at a user's state and time. Return the length of the interval in the user's units."
function evaluate!(user_ode::UserUnitsODE, x, p, t, shift = 0.0)
    (; ode, times, loaded_parameters) = user_ode
    p == loaded_parameters || CCNN.load_parameters!(ode.batch.system, copyto!(loaded_parameters, p))
    k = clamp(searchsortedfirst(times, t) - 1, 1, length(times) - 1)
    span = times[k + 1] - times[k]
    ode.interval_range = (k - 1):(k - 1)
    evaluate!(ode, (x .- user_ode.offsets) ./ user_ode.scales, (t - times[k]) / span, shift)
    return span
end

function evaluate_rhs!(dx, user_ode::UserUnitsODE, x, p, t, shift = 0.0)
    span = evaluate!(user_ode, x, p, t, shift)
    dx .= user_ode.ode.dx .* user_ode.scales .* (user_ode.ode.batch.span / span)
    return span
end

function CCNN.create_ode_problem(problem::CCNN.Problem{Float64}, p, times, offsets, scales)
    (; system, grid, segments) = problem
    batch = CCNN.assign_segments!(Batch{Float64}(system, grid), segments, [1])
    n, p = sizes(system).state_count, Vector{Float64}(p)
    pad_to_states(values, default) = [Vector{Float64}(values); fill(default, n - length(values))]
    user_ode = UserUnitsODE(
        BatchODE(batch),
        Vector{Float64}(times),
        pad_to_states(offsets, 0),
        pad_to_states(scales, 1),
        copy(p),
    )
    CCNN.load_parameters!(system, p)
    x = zeros(n)
    CCNN.initialize!(x, batch)
    function jac(J, x, p, t)
        span = evaluate!(user_ode, x, p, t)
        CCNN.jacobian!(J, system, user_ode.ode.λ, user_ode.ode.x̄, user_ode.ode.tape, 1)
        J .*= user_ode.scales ./ user_ode.scales' .* (batch.span / span)
        return nothing
    end
    function tgrad(out, x, p, t)
        time_derivative!(
            out,
            shift -> (dx = similar(out); dx / evaluate_rhs!(dx, user_ode, x, p, t, shift)),
        )
        return nothing
    end
    f(dx, x, p, t) = (evaluate_rhs!(dx, user_ode, x, p, t); nothing)
    equations = ODEFunction{true, SciMLBase.FullSpecialize}(f; jac, tgrad)
    interior_times = user_ode.times[2:(end - 1)]
    knots = sizes(system).input_count > 0 ? (; d_discontinuities = interior_times) : (;)
    span = (first(user_ode.times), last(user_ode.times))
    return ODEProblem(equations, user_ode.offsets + user_ode.scales .* x, span, p; knots...)
end
