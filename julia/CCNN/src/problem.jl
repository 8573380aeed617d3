"A system with its data and integrator. Workers and summation buffers are cached across calls."
mutable struct Problem{T}
    const system::System{T}
    const grid::Grid
    const integrator::AbstractIntegrator
    segments::Segments
    dense_output::Bool
    const workers::Dict{DataType, Vector{Any}}
    const buffer_pool::Dict{Tuple{Int, Int}, Vector{Matrix{T}}}
end

function Problem(system::System{T}, grid, integrator, segments) where {T}
    (; input_count, output_count) = sizes(system)
    size(grid.inputs)[2:3] == (input_count, length(grid.t)) ||
        throw(DimensionMismatch(
            "the system has $input_count inputs, the grid $(size(grid.inputs))",
        ))
    size(grid.targets) == (output_count, length(grid.t)) && length(grid.weights) == output_count ||
        throw(DimensionMismatch(
            "the system has $output_count outputs, the grid $(size(grid.targets))",
        ))
    return set_segments!(
        Problem{T}(system, grid, integrator, segments, false, Dict(), Dict()),
        segments,
    )
end

"Replace the problem's segments."
function set_segments!(problem::Problem, segments::Segments)
    (; first, scored, last, contexts, encoded) = segments
    (; context_size, state_count) = sizes(problem.system)
    expected = (encoded ? context_size : state_count, length(first))
    size(contexts) == expected && length(first) == length(scored) == length(last) ||
        throw(DimensionMismatch("segments need contexts of size $expected, not $(size(contexts))"))
    all(s -> 1 <= first[s] <= last[s] <= length(problem.grid.t), eachindex(first)) ||
        throw(ArgumentError("a segment lies outside the grid"))
    problem.segments = segments
    return problem
end

"Enable dense output if `allowed` and supported. Without it, steps end at every node."
function set_dense_output!(problem::Problem, allowed)
    dense_output = allowed && supports_dense_output(problem.integrator, problem.system)
    dense_output == problem.dense_output || empty!(problem.workers)
    problem.dense_output = dense_output
    return problem
end

function load_parameters!(problem::Problem, p)
    count = sizes(problem.system).parameter_count
    length(p) == count ||
        throw(DimensionMismatch("the system has $count parameters, not $(length(p))"))
    load_parameters!(problem.system, p)
    return problem
end

"""
Select the element type for `count` segments. `task` is `:solve`, `:gradient`, `:jacobian`, or
`:segment_jacobian` for Jacobians that are not summed over the segments.
"""
select_element_type(::AbstractIntegrator, ::System{T}, count, _) where {T} = count > 2 ?
    lanes_type(T) :
    T
get_thread_count(::AbstractIntegrator) = Threads.nthreads()

"The maximum number of chunks in a reduction. It must not depend on the thread count."
const MAX_CHUNK_COUNT = 32

"""
Adds partial sums in chunk order, so that the total is independent of the thread count. A partial
sum that arrives out of order is kept in `pending`, and does not block its thread.
"""
mutable struct OrderedSum{T}
    const total::Matrix{Float64}
    const pending::Vector{Union{Nothing, Matrix{T}}}
    const buffer_pool::Vector{Matrix{T}}
    const lock::ReentrantLock
    added_count::Int
end

OrderedSum(problem::Problem{T}, row_count, column_count, chunk_count) where {T} = OrderedSum{T}(
    zeros(row_count, column_count),
    fill(nothing, chunk_count + 1),
    get!(Vector{Matrix{T}}, problem.buffer_pool, (row_count, column_count)),
    ReentrantLock(),
    0,
)

function acquire_buffer!(sum::OrderedSum{T}) where {T}
    reused = @lock sum.lock isempty(sum.buffer_pool) ? nothing : pop!(sum.buffer_pool)
    return reused === nothing ? allocate_buffer(T, size(sum.total)...) : fill!(reused, 0)
end

function submit_partial_sum!(sum::OrderedSum, chunk, sums)
    @lock sum.lock begin
        sum.pending[chunk] = sums
        while (next = sum.pending[sum.added_count + 1]) !== nothing
            @inbounds @simd for i in eachindex(sum.total)
                sum.total[i] += next[i]
            end
            push!(sum.buffer_pool, next)
            sum.added_count += 1
        end
    end
end

"""
Run `work!(sums, worker)` for each batch of `subset`, and return the total of the `sums`,
which are `row_count × column_count`. `dt` is the step of the call.
"""
function reduce_batches(
    work!,
    problem::Problem{T},
    subset,
    dt,
    task,
    row_count,
    column_count,
) where {T}
    @nospecialize work!
    (; system, grid, integrator, segments) = problem
    V = select_element_type(integrator, system, length(subset), task)
    # Batching segments of similar length minimises the number of idle lanes.
    order = subset[sortperm([segments.first[s] - segments.last[s] for s in subset])]
    batch_size = lane_count(V)::Int
    batches = [order[i:min(i + batch_size - 1, end)] for i in 1:batch_size:length(order)]
    chunk_count = min(length(batches), MAX_CHUNK_COUNT)
    task_count = min(get_thread_count(integrator)::Int, chunk_count)
    workers = get!(Vector{Any}, problem.workers, V)
    while length(workers) < task_count
        node_worker = create_worker(integrator, Batch{V}(system, grid))
        push!(workers, problem.dense_output ? DenseOutputWorker(node_worker) : node_worker)
    end
    sum = OrderedSum(problem, row_count, column_count, chunk_count)
    claimed_count = Threads.Atomic{Int}(0)
    function run(w)
        while (chunk = Threads.atomic_add!(claimed_count, 1) + 1) <= chunk_count
            sums = acquire_buffer!(sum)
            for b in chunk:chunk_count:length(batches)
                assign_segments!(get_batch(workers[w]), segments, batches[b])
                initialize_tolerances!(workers[w], get_batch(workers[w]), integrator, dt)
                work!(sums, workers[w])
            end
            submit_partial_sum!(sum, chunk, sums)
        end
    end
    timed_out = Threads.Atomic{Bool}(false)
    function run_until_deadline(w)
        try
            run(w)
        catch error
            error isa DeadlineExceededError || rethrow()
            timed_out[] = true
        end
    end
    tasks = Task[Threads.@spawn(run_until_deadline(w)) for w in 2:task_count]
    try
        task_count > 0 && run_until_deadline(1)
    finally
        foreach(wait, tasks)
    end
    if timed_out[]
        empty!(problem.workers) # They hold partial sums.
        throw(DeadlineExceededError())
    end
    return sum.total
end

"Solve the segments in `subset`, saving the states at the nodes `save_indices`."
function simulate(problem::Problem, subset, dt, save_indices)
    result = SimulationResult(problem.system, problem.grid, problem.segments, subset, save_indices)
    reduce_batches(problem, subset, dt, :solve, 0, 0) do _, worker
        visit_nodes!(x -> record!(result, get_batch(worker), x), worker, dt)
        for (l, s) in enumerate(get_batch(worker).segment_indices)
            result.step_limited[s] = get_batch(worker).step_limited[l]
        end
    end
    return result
end

nan_to_inf(loss) = isnan(loss) ? Inf : loss

function batch_loss(worker, dt)
    sum = Ref(0.0)
    visit_nodes!(x -> sum[] += node_loss(get_batch(worker), x), worker, dt)
    return sum[]
end

"The loss over `subset`, which is `Inf` if a segment diverges."
function compute_loss(problem::Problem, subset, dt)
    totals = reduce_batches(problem, subset, dt, :solve, 1, 1) do sums, worker
        sums[1] += batch_loss(worker, dt)
    end
    return nan_to_inf(totals[1])
end

function compute_loss_gradient(problem::Problem, subset, dt)
    count = sizes(problem.system).parameter_count
    totals = reduce_batches(problem, subset, dt, :gradient, count + 1, 1) do sums, worker
        loss = add_loss_gradient!(Panel(sums), worker, dt)
        sums[count + 1] += loss
    end
    return nan_to_inf(totals[end]), totals[1:count]
end

"The loss, `Jᵀr` and `JᵀJ`, where `J` is the Jacobian of the residuals `r`."
function compute_normal_equations(problem::Problem, subset, dt)
    count = sizes(problem.system).parameter_count
    totals = reduce_batches(problem, subset, dt, :jacobian, count + 1, count + 1) do sums, worker
        add_normal_equations!(sums, worker, dt)
    end
    JᵀJ = [totals[min(i, j), max(i, j)] for i in 1:count, j in 1:count]
    return nan_to_inf(totals[end]), totals[1:count, end], JᵀJ
end

"`[J r]ᵀ [J r]` per segment, where `J` is the Jacobian by the last `trailing_count` parameters."
function compute_segment_grams(problem::Problem, subset, dt, trailing_count)
    results = zeros(trailing_count + 1, trailing_count + 1, length(problem.segments.first))
    reduce_batches(problem, subset, dt, :segment_jacobian, 0, 0) do _, worker
        compute_lane_grams!(results, worker, get_batch(worker), dt)
    end
    return results
end

function compute_lane_grams!(results, worker, batch::Batch{V}, dt) where {V}
    sums = allocate_buffer(V, size(results, 1), size(results, 1))
    add_normal_equations!(sums, worker, dt)
    for (l, s) in enumerate(batch.segment_indices), j in axes(results, 2), i in 1:j
        results[i, j, s] = results[j, i, s] = lane(sums[i, j], l)
    end
end

"`dx/dt` at one state and input, and its Jacobian by `[x; u]`."
function linearize(system::System{T}, x, u, t) where {T}
    (; state_count, input_count) = sizes(system)
    length(x) == state_count && length(u) == input_count ||
        throw(DimensionMismatch("the system has $state_count states and $input_count inputs"))
    dx = zeros(T, state_count)
    J = zeros(state_count, state_count + input_count)
    tape = allocate_tape(system, T, 1)
    rhs!(dx, system, Vector{T}(x), Vector{T}(u), T(t), tape, 1)
    jacobian!(J, system, zeros(T, state_count), zeros(T, state_count + input_count), tape, 1)
    return Vector{Float64}(dx), J
end

"The outputs at one state and input, and their Jacobian by `[x; u]`."
function linearize_outputs(system::System{T}, x, u, t) where {T}
    (; state_count, input_count, output_count, parameter_count) = sizes(system)
    y = zeros(T, output_count)
    C = zeros(output_count, state_count + input_count)
    tape = allocate_tape(system, T, 1)
    observe!(y, system, Vector{T}(x), Vector{T}(u), T(t), tape)
    for i in 1:output_count
        x̄ = zeros(T, state_count + input_count)
        observe_pullback!(
            x̄,
            Panel(allocate_buffer(T, parameter_count, 1)),
            system,
            set_unit_vector!(similar(y), i),
            tape,
        )
        C[i, :] = x̄
    end
    return Vector{Float64}(y), C
end
