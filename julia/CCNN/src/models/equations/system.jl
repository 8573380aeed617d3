"""
A user's equations, as three [`Program`](@ref)s. `initial_program` maps a context to the initial
state. `rhs_program` and `output_program` read `[x; u; t]`. Outputs after the first
`measured_count` are costs. `peak_ratios` is empty unless the absolute tolerances are relative to
the states' magnitudes (tolerances.jl).
"""
struct EquationSystem{T} <: System{T}
    sizes::Sizes
    initial_program::Program{T}
    rhs_program::Program{T}
    output_program::Program{T}
    measured_count::Int
    p::Vector{T}
    peak_ratios::Vector{Float64}
    step_budget::Int
end

has_user_units(::EquationSystem) = true
has_relative_abstol(system::EquationSystem) = !isempty(system.peak_ratios)
has_memory(system::EquationSystem) = !isempty(system.rhs_program.memories)
is_cost(system::EquationSystem, i) = i > system.measured_count

"Only the networks have a layout that Julia computes. Python addresses the other parameters."
function get_parameter_blocks(system::EquationSystem)
    blocks = [
        system.initial_program.blocks
        system.rhs_program.blocks
        system.output_program.blocks
    ]
    return ParameterBlock[(b.linear.parameter_offset, count_parameters(b), 1) for b in blocks]
end

function load_parameters!(system::EquationSystem, p)
    copyto!(system.p, p)
    foreach(
        program -> load_parameters!(program, p),
        (system.initial_program, system.rhs_program, system.output_program),
    )
end

"A history makes `initial_program` far longer than the other programs, so it has its own tape."
function allocate_initial_tape(system::EquationSystem, context, ::Matrix{V}) where {V}
    return copyto!(allocate_buffer(V, tape_height(system.initial_program), 1), context)
end

function initial_state!(x, system::EquationSystem, context, tape)
    forward!(x, system.initial_program, system.p, allocate_initial_tape(system, context, tape), 1)
end

function initial_state_gradient!(g, system::EquationSystem, context, x̄, tape)
    initial_tape = allocate_initial_tape(system, context, tape)
    run!(system.initial_program, system.p, initial_tape, 1)
    pullback!(system.initial_program, x̄, initial_tape, 1)
    gradient!(g, system.initial_program, initial_tape, 1:1)
end

@inline function write_arguments!(tape, slot, x, u, t)
    @inbounds for i in eachindex(x)
        tape[i, slot] = x[i]
    end
    @inbounds for i in eachindex(u)
        tape[length(x) + i, slot] = u[i]
    end
    @inbounds tape[length(x) + length(u) + 1, slot] = t
    return tape
end

function rhs!(dx, system::EquationSystem, x, u, t, tape, slot)
    forward!(dx, system.rhs_program, system.p, write_arguments!(tape, slot, x, u, t), slot)
end

function rhs_pullback!(x̄, system::EquationSystem, λ, tape, slot)
    r̄ = pullback!(system.rhs_program, λ, tape, slot)
    @inbounds for i in eachindex(x̄)
        x̄[i] = r̄[i]
    end
end

rhs_gradient!(g, system::EquationSystem, tape, slots) = gradient!(
    g,
    system.rhs_program,
    tape,
    slots,
)

function observe!(y, system::EquationSystem, x, u, t, tape)
    forward!(y, system.output_program, system.p, write_arguments!(tape, 1, x, u, t), 1)
end

function observe_pullback!(x̄, g, system::EquationSystem, ȳ, tape)
    r̄ = pullback!(system.output_program, ȳ, tape, 1)
    @inbounds for i in eachindex(x̄)
        x̄[i] += r̄[i]
    end
    gradient!(g, system.output_program, tape, 1:1)
end
