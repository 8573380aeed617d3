# Functions that the package extensions define, once their packages are loaded.

"A request has a setting that the engine does not support. Python raises it as a `SettingError`."
struct UnsupportedSettingError <: Exception
    code::String
    message::String
end

"Create the [`AbstractIntegrator`](@ref) for a system from the SciML engine's `integrator` message."
function create_sciml_integrator end

"""
    create_ode_problem(problem, p, times, offsets, scales)

The first segment of `problem` as an `ODEProblem`. Its nodes are at `times`, and its
leading states are `offsets + scales * x`.
"""
function create_ode_problem end

"""
    lux_layer(; outputs, inputs = 0, hidden = 0, order, window, widths = [16], input, ...)

The right-hand side of a Continuous CNN as a Lux layer, for `DiffEqFlux.NeuralODE`. It needs
Lux, DiffEqFlux, ComponentArrays and Zygote to be loaded.

The state is `[y; hidden; memory; t]`, with `order` coefficients for each output and then for
each input; `lux_state` makes one. `input(t)` returns the vector of inputs. `network`, a Lux
model, replaces the `tanh` layers of the given `widths`.
"""
function lux_layer end

"    lux_state(layer, y, t = 0): the state at time `t`, after the signals have been constant."
function lux_state end

"A constructor of [`Block`](@ref)s whose network is the given Lux model."
function create_lux_block_constructor end

"Return a Lux model's initial parameters as one vector."
function initialize_lux_parameters end

"The pullback of a solve, taken through `DiffEqFlux.NeuralODE`."
function lux_pullback end
