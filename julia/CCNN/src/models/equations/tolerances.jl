# Absolute tolerances for equations in any units. State `i` gets `peak_ratios[i]` times its largest
# magnitude so far, in each segment separately. A state that starts at zero has no magnitude yet,
# so pilot solves measure it at the first node where it is nonzero.
#
# Matrices here are indexed by `[lane, state]`.

const MAX_PILOT_COUNT = 8

"The magnitude that the first pilot solve assumes. Later ones correct it."
const ASSUMED_MAGNITUDE = 1.0e3

"Set `magnitudes` to `abs.(x)`. The coefficients of one memory share their maximum."
function measure_magnitudes!(magnitudes, system::EquationSystem, x)
    for i in axes(magnitudes, 2), l in axes(magnitudes, 1)
        magnitudes[l, i] = abs(lane(x[i], l))
    end
    for memory in system.rhs_program.memories, l in axes(magnitudes, 1)
        coefficients = view(magnitudes, l, (memory.offset + 1):(memory.offset + memory.order))
        fill!(coefficients, maximum(coefficients))
    end
    return magnitudes
end

"""
Raise `floors` where `selected` to the rounding error that a state accumulates over an interval,
if the terms of its derivative cancel. No step size can control the error below that.
"""
function raise_rounding_floors!(floors, selected, batch::Batch{V}, x) where {V}
    (; system, grid, segments, tape) = batch
    dx, λ = allocate_buffer(V, length(x)), allocate_buffer(V, length(x))
    evaluate_rhs!(dx, batch, x, zero(V), tape, 1)
    values = get_registers(system.rhs_program, tape, 1)
    for i in 1:minimum(memory -> memory.offset, system.rhs_program.memories; init = length(x))
        any(view(selected, :, i)) || continue
        r̄, terms = pullback!(system.rhs_program, set_unit_vector!(λ, i), tape, 1), zero(V)
        for k in eachindex(values)
            terms += abs(finite_or_zero(r̄[k] * values[k]))
        end
        for (l, s) in enumerate(batch.segment_indices)
            selected[l, i] && abs(lane(dx[i], l)) < 1.0e-6 * lane(terms, l) || continue
            first, last = segments.first[s], segments.last[s]
            interval = (grid.t[last] - grid.t[first]) / max(last - first, 1)
            duration = min(interval, 1 / abs(lane(r̄[i], l)))
            floors[l, i] = max(floors[l, i], 100eps() * lane(terms, l) * duration)
        end
    end
end

"Solve until each `pending` state is nonzero at a node, and return its magnitude there."
function run_pilot!(floors, pending, worker, batch::Batch, dt)
    found, current, is_new = zero(floors), zero(floors), zero(pending)
    visit_nodes!(worker, dt) do x
        measure_magnitudes!(current, batch.system, x)
        is_new .= pending .& (found .== 0) .& (current .!= 0)
        any(is_new) || return
        found .= ifelse.(is_new, current, found)
        raise_rounding_floors!(floors, is_new, batch, x)
        any(k -> pending[k] && found[k] == 0, eachindex(found)) ||
            (batch.interval_count = batch.node)
        return
    end
    return found
end

function initialize_tolerances!(worker, batch::Batch{V, <:EquationSystem}, integrator, dt) where {V}
    (; system, abstol) = batch
    fill!(abstol, integrator.abstol)
    has_relative_abstol(system) || return nothing
    x, interval_count = allocate_buffer(V, size(abstol, 2)), batch.interval_count
    initialize!(x, batch)
    magnitudes, floors = measure_magnitudes!(zero(abstol), system, x), copy(abstol)
    pending, ratios = Matrix{Bool}(undef, size(abstol)), system.peak_ratios
    raise_rounding_floors!(floors, fill!(pending, true), batch, x)
    for i in axes(abstol, 2), l in axes(abstol, 1)
        pending[l, i] = magnitudes[l, i] == 0 && l <= length(batch.segment_indices)
        magnitude = magnitudes[l, i] > 0 ? magnitudes[l, i] : ASSUMED_MAGNITUDE
        abstol[l, i] = max(ratios[i] * magnitude, floors[l, i])
    end
    previous_abstol = copy(abstol)
    for pilot in 1:MAX_PILOT_COUNT
        any(pending) || break
        found = run_pilot!(floors, pending, worker, batch, dt)
        for i in axes(abstol, 2), l in axes(abstol, 1)
            pending[l, i] || continue
            magnitude, used, previous = found[l, i], abstol[l, i], previous_abstol[l, i]
            target = ratios[i] * magnitude
            # Growth can amplify an early error, so a tighter solve must confirm the magnitude.
            confirmed = used <= 0.01previous &&
                abs(magnitude - magnitudes[l, i]) <= 10 * integrator.reltol * magnitude
            if !(0 < magnitude < Inf)
                abstol[l, i], pending[l, i] = previous, false
            elseif confirmed
                abstol[l, i], pending[l, i] = max(min(previous, target), floors[l, i]), false
            else
                abstol[l, i] = max(pilot == 1 ? target : min(target, 1.0e-4used), floors[l, i])
                pending[l, i] = abstol[l, i] > floors[l, i]
            end
            magnitudes[l, i], previous_abstol[l, i] = magnitude, used
        end
    end
    batch.interval_count = interval_count
    return nothing
end
