"""
A latent ODE, whose loss is the negative evidence lower bound of a segment's observations `y`
given the record's earlier ones:

    KL(q(z₀ | past, y) ‖ p(z₀ | past)) - log p(y | z₀),    z₀ sampled from q

`prior` reads forward through the `span` before node `scored`. `posterior` reads backward through
the rest of the segment, and returns a correction to the prior's mean and log standard deviation.

The state is `[KL; z; memory]`. The divergence is a constant state, so that the initial state is
a function of the parameters alone. `dynamics` is the right-hand side of the other states.

The outputs are each channel's mean, followed by the log standard deviation of its noise,
`log_std_bias + log_std_range * tanh(⋅)`. The grid's targets for that second half are NaN.

A context is `[use_posterior; ε; input memory]`, and `z₀ = mean + std * ε`. The mean and `std` are
the posterior's if `use_posterior` is 1, and the prior's if it is 0.
"""
struct LatentSystem{T, D <: NeuralSystem{T}} <: System{T}
    sizes::Sizes
    channel_count::Int
    latent_count::Int
    log_std_range::T
    dynamics::D
    decoder::Block{T, Perceptron{T}}
    log_std_bias::Dense{T}
    prior::Encoder{T}
    posterior::Encoder{T}
end

function LatentSystem{T}(
    dynamics::NeuralSystem{T};
    channel_count,
    decoder_widths,
    log_std_range,
    encoder...,
) where {T}
    (; input_count, state_count, sensitive_count) = sizes(dynamics)
    latent_count, parameter_offset = learned_state_count(dynamics), count_parameters(dynamics.field)
    decoder = Block{T}(latent_count, 2channel_count, parameter_offset; widths = decoder_widths)
    log_std_bias = Dense{T}(
        channel_count,
        0,
        true,
        parameter_offset += count_parameters(decoder),
        0,
        0,
    )
    shared = (; channel_count, input_count, latent_count, encoder...)
    prior = Encoder{T}(
        parameter_offset += count_parameters(log_std_bias);
        condition_size = 0,
        shared...,
    )
    posterior = Encoder{T}(
        parameter_offset += count_parameters(prior);
        condition_size = 2latent_count,
        shared...,
    )
    dimensions = Sizes(;
        state_count = 1 + state_count,
        sensitive_count = 1 + sensitive_count,
        input_count,
        output_count = 2channel_count,
        context_size = 1 + latent_count + state_count - sensitive_count,
        parameter_count = parameter_offset + count_parameters(posterior),
        tape_height = 2max(dynamics.field.value_row_count, decoder.value_row_count) + 1,
    )
    parts = (dynamics, decoder, log_std_bias, prior, posterior)
    return LatentSystem{T, typeof(dynamics)}(
        dimensions,
        channel_count,
        latent_count,
        log_std_range,
        parts...,
    )
end

function get_parameter_blocks(system::LatentSystem)
    (; dynamics, decoder, log_std_bias, prior, posterior) = system
    return get_parameter_blocks(Any[dynamics.field, decoder, log_std_bias, prior, posterior])
end

function load_parameters!(system::LatentSystem, p)
    load_parameters!(system.dynamics.field, p)
    load_parameters!(system.decoder, p)
    load_parameters!(system.log_std_bias, p)
    load_parameters!(system.prior, p)
    load_parameters!(system.posterior, p)
end

has_memory(system::LatentSystem) = has_memory(system.dynamics)
is_smooth(system::LatentSystem) = is_smooth(system.dynamics)

@inline dynamic_states(x) = @inbounds view(x, 2:length(x))

@inline function rhs!(dx, system::LatentSystem, x, u, t, tape, slot)
    dx[1] = zero(eltype(dx))
    rhs!(dynamic_states(dx), system.dynamics, dynamic_states(x), u, t, tape, slot)
end

@inline function rhs_pullback!(x̄, system::LatentSystem, λ, tape, slot)
    x̄[1] = zero(eltype(x̄))
    rhs_pullback!(dynamic_states(x̄), system.dynamics, dynamic_states(λ), tape, slot)
end

rhs_gradient!(g, system::LatentSystem, tape, slots) = rhs_gradient!(g, system.dynamics, tape, slots)

function observe!(y, system::LatentSystem, x, _, _, tape)
    (; channel_count, decoder, log_std_bias, log_std_range) = system
    (; a, f) = get_tape_offsets(decoder, tape, 1)
    @inbounds for i in 1:system.latent_count
        tape[a + i] = x[1 + i]
    end
    forward!(decoder, tape, 1)
    @inbounds for c in 1:channel_count
        y[c] = tape[f + c]
        tape[f + channel_count + c] = tanh(tape[f + channel_count + c])
        y[channel_count + c] = log_std_range * tape[f + channel_count + c] + log_std_bias.weights[c]
    end
end

function observe_pullback!(x̄, g, system::LatentSystem, ȳ, tape)
    (; channel_count, decoder, log_std_bias, log_std_range) = system
    (; f, ā, f̄) = get_tape_offsets(decoder, tape, 1)
    @inbounds for c in 1:channel_count
        tape[f̄ + c] = ȳ[c]
        activation = tape[f + channel_count + c]
        tape[f̄ + channel_count + c] = log_std_range *
            (1 - activation * activation) *
            ȳ[channel_count + c]
        add!(g.data, g.offset + log_std_bias.parameter_offset + c, ȳ[channel_count + c])
    end
    pullback!(decoder, tape, 1, system.latent_count)
    gradient!(g, decoder, tape, 1:1)
    @inbounds for i in 1:system.latent_count
        x̄[1 + i] += tape[ā + i]
    end
end

const LatentBatch{V} = Batch{V, <:LatentSystem}

@inline exp_lanes(x::V) where {V} = gather(l -> exp(lane(x, l)), V)

"Return 1 in the active lanes that are at their segment's first node, and 0 in the others."
@inline function first_node_mask(batch::Batch{V}) where {V}
    (; segments, nodes, active) = batch
    return gather(l -> active[l] && nodes[l] == segments.first[get_segment_index(batch, l)], V)
end

"Channel `c`'s weight in the likelihood, its `1 / σ`, and its weighted residual over `σ`."
@inline function standardized_residual(batch::LatentBatch, c)
    weight, r = compute_residual(batch, c)
    inverse_std = sum_lanes(weight) == 0 ?
        weight :
        exp_lanes(-batch.y[batch.system.channel_count + c])
    return weight, inverse_std, r * inverse_std
end

function node_loss(batch::LatentBatch, x)
    (; channel_count) = batch.system
    y, sum = evaluate_outputs!(batch, x), first_node_mask(batch) * x[1]
    for c in 1:channel_count
        weight, _, r = standardized_residual(batch, c)
        sum += r * r / 2 + weight * weight * (y[channel_count + c] + log(2π) / 2)
    end
    return Float64(sum_lanes(sum))
end

function node_pullback!(x̄, g, batch::LatentBatch, x)
    (; channel_count) = batch.system
    y = evaluate_outputs!(batch, x)
    for c in 1:channel_count
        weight, inverse_std, r = standardized_residual(batch, c)
        y[c], y[channel_count + c] = weight * inverse_std * r, weight * weight - r * r
    end
    x̄[1] += first_node_mask(batch)
    observe_pullback!(x̄, g, batch.system, y, batch.tape)
end

"The passes of both encoders, and their results."
struct InferenceWorkspace{V}
    prior_pass::EncoderPass{V}
    posterior_pass::EncoderPass{V}
    prior::Vector{V}
    correction::Vector{V}
    prior_cotangent::Vector{V}
end

function create_workspace(system::LatentSystem, ::Type{V}) where {V}
    results = (allocate_buffer(V, 2system.latent_count) for _ in 1:3)
    return InferenceWorkspace{V}(
        EncoderPass{V}(system.prior),
        EncoderPass{V}(system.posterior),
        results...,
    )
end

"Schedule the steps of both encoders. A record begins where the grid's time is zero."
function schedule_steps!(inference::InferenceWorkspace{V}, batch::LatentBatch{V}) where {V}
    (; system, grid, segments) = batch
    for l in 1:lane_count(V)
        s = get_segment_index(batch, l)
        first, scored = segments.first[s], segments.scored[s]
        start_time, oldest = grid.t[first], first
        while grid.t[oldest] > 0 &&
                oldest > 1 &&
                start_time - grid.t[oldest - 1] <= system.prior.span
            oldest -= 1
        end
        last = segments.contexts[1, s] == 1 ? segments.last[s] : 0
        schedule_steps!(
            inference.prior_pass,
            l,
            system.prior,
            grid,
            oldest:1:(scored - 1),
            start_time,
        )
        schedule_steps!(
            inference.posterior_pass,
            l,
            system.posterior,
            grid,
            last:-1:scored,
            start_time,
        )
    end
end

"The memories of `z`, as opposed to those of the inputs."
get_latent_memories(system::LatentSystem) = Iterators.filter(
    memory -> memory.source <= system.latent_count,
    system.dynamics.memories,
)

function encode_state!(x, batch::LatentBatch{V}) where {V}
    (; system, context) = batch
    (; latent_count) = system
    inference = batch.workspace::InferenceWorkspace{V}
    (; prior_pass, posterior_pass, prior, correction) = inference
    schedule_steps!(inference, batch)
    copyto!(prior, infer!(prior_pass, system.prior, batch, V[]))
    correction .= infer!(posterior_pass, system.posterior, batch, prior) .* Ref(context[1])
    fill!(x, zero(V))
    for i in 1:latent_count
        standardized_shift = correction[i] * exp_lanes(-prior[latent_count + i])
        log_std_ratio = correction[latent_count + i]
        x[1] += (standardized_shift * standardized_shift + exp_lanes(2log_std_ratio) - 1) / 2 -
            log_std_ratio
        x[1 + i] = prior[i] +
            correction[i] +
            exp_lanes(prior[latent_count + i] + log_std_ratio) * context[1 + i]
    end
    # The history of z is not measured, so it is assumed constant.
    for memory in get_latent_memories(system)
        x[2 + memory.offset] = x[1 + memory.source]
    end
    for i in 1:(length(context) - 1 - latent_count)
        x[system.sizes.sensitive_count + i] = context[1 + latent_count + i]
    end
end

function encode_state_gradient!(g, batch::LatentBatch{V}, x̄) where {V}
    (; system, context) = batch
    (; latent_count) = system
    inference = batch.workspace::InferenceWorkspace{V}
    (; prior_pass, posterior_pass, prior, correction, prior_cotangent) = inference
    correction_cotangent = get_output_cotangent(posterior_pass, system.posterior)
    copyto!(prior_cotangent, 1, x̄, 2, latent_count)
    for memory in get_latent_memories(system)
        prior_cotangent[memory.source] += x̄[2 + memory.offset]
    end
    for i in 1:latent_count
        z̄ = prior_cotangent[i]
        inverse_std = exp_lanes(-prior[latent_count + i])
        log_std_ratio = correction[latent_count + i]
        standardized_shift = correction[i] * inverse_std
        log_std_cotangent = z̄ * exp_lanes(prior[latent_count + i] + log_std_ratio) * context[1 + i]
        prior_cotangent[latent_count + i] = log_std_cotangent -
            x̄[1] * standardized_shift * standardized_shift
        correction_cotangent[i] = context[1] * (z̄ + x̄[1] * standardized_shift * inverse_std)
        correction_cotangent[latent_count + i] = context[1] *
            (log_std_cotangent + x̄[1] * (exp_lanes(2log_std_ratio) - 1))
    end
    infer_gradient!(g, prior_cotangent, posterior_pass, system.posterior)
    copyto!(get_output_cotangent(prior_pass, system.prior), prior_cotangent)
    infer_gradient!(g, V[], prior_pass, system.prior)
end
