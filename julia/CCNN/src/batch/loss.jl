# The loss is the sum of squared weighted residuals over observed, scored outputs.

"Whether output `i` is a cost, whose weighted residual enters the loss without being squared."
@inline is_cost(::System, _) = false

"The weight and the weighted residual of output `i`. Call `evaluate_outputs!` first."
@inline function compute_residual(batch::Batch{V}, i) where {V}
    grid, target, infinity = batch.grid, @inbounds(batch.targets[i]), convert(V, Inf)
    weight = ifless(target, infinity, batch.scored * convert(V, @inbounds grid.weights[i]), zero(V))
    return weight, weight * (@inbounds(batch.y[i]) - ifless(target, infinity, target, zero(V)))
end

"Whether any lane has a residual at the current node."
is_scored(batch::Batch) = any(i -> sum_lanes(compute_residual(batch, i)[1]) > 0, eachindex(batch.y))

"The loss at the current node."
function node_loss(batch::Batch{V}, x) where {V}
    sum = zero(V)
    @inbounds for i in eachindex(evaluate_outputs!(batch, x))
        _, r = compute_residual(batch, i)
        sum = is_cost(batch.system, i) ? sum + r : madd(r, r, sum)
    end
    return Float64(sum_lanes(sum))
end

"Add the gradient of the loss at the current node to `x̄` and `g`."
function node_pullback!(x̄, g, batch::Batch, x)
    y = evaluate_outputs!(batch, x)
    @inbounds for i in eachindex(y)
        weight, r = compute_residual(batch, i)
        y[i] = is_cost(batch.system, i) ? weight : 2 * weight * r
    end
    observe_pullback!(x̄, g, batch.system, y, batch.tape)
end

const GRAM_BUFFER_ROW_COUNT = 64

"""
Accumulates the upper triangle of `[J r]ᵀ [J r]`, which holds `JᵀJ`, `Jᵀr` and the loss, from
buffered rows, without storing `J`. A row has `length` entries. If the target matrix is smaller,
only the trailing entries are used.
"""
mutable struct GramAccumulator{V}
    const rows::Matrix{V}
    const length::Int
    pending_count::Int
    const x̄::Vector{V}
    const ȳ::Vector{V}
    const coefficients::Matrix{V}
end

function GramAccumulator{V}(system) where {V}
    (; parameter_count, sensitive_count, output_count) = sizes(system)
    return GramAccumulator{V}(
        allocate_buffer(V, (parameter_count + 1) | 1, GRAM_BUFFER_ROW_COUNT),
        parameter_count + 1,
        0,
        allocate_buffer(V, sensitive_count),
        allocate_buffer(V, output_count),
        allocate_buffer(V, 1, sensitive_count),
    )
end

"Add the current node's residuals to `sums`, given the sensitivities `S[p, i] = ∂xᵢ/∂p`."
function add_node_rows!(sums, gram::GramAccumulator{V}, batch::Batch, x, S) where {V}
    (; parameter_count, sensitive_count) = sizes(batch.system)
    (; rows, x̄, ȳ, coefficients) = gram
    for i in eachindex(evaluate_outputs!(batch, x))
        weight, r = compute_residual(batch, i)
        sum_lanes(weight) == 0 && continue
        row = Panel(rows, gram.pending_count * size(rows, 1))
        gram.pending_count += 1
        fill!(view(rows, :, gram.pending_count), zero(V))
        rows[parameter_count + 1, gram.pending_count] = r
        fill!(x̄, zero(V))
        fill!(ȳ, zero(V))[i] = weight
        observe_pullback!(x̄, row, batch.system, ȳ, batch.tape)
        copyto!(coefficients, x̄)
        add_outer_product!(row, Panel(S), Panel(coefficients), parameter_count, 1, sensitive_count)
        gram.pending_count == GRAM_BUFFER_ROW_COUNT && flush!(sums, gram)
    end
end

function flush!(sums, gram::GramAccumulator{V}) where {V}
    n, block_size = size(sums, 1), 16 * rows_per_register(V)
    for i in 0:block_size:(n - 1)
        rows = Panel(gram.rows, gram.length - n + i)
        add_outer_product!(
            Panel(sums, i * n + i),
            rows,
            rows,
            min(block_size, n - i),
            n - i,
            gram.pending_count,
        )
    end
    gram.pending_count = 0
    return nothing
end

"Set `S` to the sensitivities of the segments' initial states. `x̄` is scratch space."
function initialize_sensitivities!(S::Matrix{V}, batch::Batch, x̄) where {V}
    fill!(S, zero(V))
    for i in eachindex(x̄)
        initialize_gradient!(Panel(S, (i - 1) * size(S, 1)), batch, set_unit_vector!(x̄, i))
    end
end
