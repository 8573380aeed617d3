legendre(i, x) = sum(k -> binomial(i, k)^2 * (x - 1)^(i - k) * (x + 1)^k, 0:i) / big(2)^i

function build_transport_matrices(order)
    A = [(2i + 1) * (i < j ? -1 : (-1)^(i - j + 1)) for i in 0:(order - 1), j in 0:(order - 1)]
    return A, [(2i + 1) * (-1)^i for i in 0:(order - 1)]
end

"The transport equation's matrices `[A B] / T`, as the product computes them."
compute_transport_jacobian(order, window) = CCNN.linearize(
    CCNN.TransportSystem{Float64}(1, order, [window]),
    zeros(order),
    [0.0],
    0.0,
)[2]

"The first `order` Legendre coefficients of `f` on [0, 1], by Boole's rule."
function project_legendre(f, order; n = 2000)
    rule = [k in (0, n) ? 7 : (14, 32, 12, 32)[k % 4 + 1] for k in 0:n] * 2 / (45n)
    τ = big.(0:n) / n
    return [Float64((2i + 1) * sum(@. rule * f(τ) * legendre(i, 2τ - 1))) for i in 0:(order - 1)]
end

@testset "running sums equal the matrices" begin
    A, B = build_transport_matrices(7)
    c = randn(Xoshiro(0), 7)
    dx, J = CCNN.linearize(CCNN.TransportSystem{Float64}(1, 7, [2.5]), c, [0.3], 0.0)
    @test dx ≈ (A * c + 0.3B) / 2.5
    @test J ≈ [A B] / 2.5
end

@testset "convergence is spectral" begin
    w = project_legendre(τ -> exp(-2τ) * cos(6τ), 24)
    for (cycles, order, expected) in (
            (1, 8, 1.6e-5),
            (1, 12, 6.6e-12),
            (4, 16, 4.9e-3),
            (4, 24, 4.0e-10),
        )
        s, J = 2π * cycles * im, compute_transport_jacobian(order, 1.0)
        c = ([s * (i == j) for i in 1:order, j in 1:order] - J[:, 1:order]) \ J[:, end]
        actual = sum(w[1:order] .* c ./ (1:2:(2order)))
        exact = sum(pole -> (exp(pole - s) - 1) / (pole - s), (-2 + 6im, -2 - 6im)) / 2
        @test abs(actual / exact - 1) < 1.5expected
    end
end

@testset "an integral equation has its closed form" begin
    # y' = -(π²/2) ∫₀¹ y(t - τ) dτ with history cos(πt). The integral is the first coefficient.
    order = 12
    system = CCNN.NeuralSystem{Float64}(;
        output_count = 1,
        input_count = 0,
        hidden_count = 0,
        widths = Int[],
        order,
        window = 1.0,
        rate = 1.0,
        output_memory = true,
        input_memory = false,
    )
    p = zeros(system.sizes.parameter_count)
    p[3] = -π^2 / 2
    CCNN.load_parameters!(system, p)
    t = collect(0:0.25:10)
    x, _ = solve(system, [1; project_legendre(τ -> cos(π * τ), order)], t, "Vern7"; dt = 0.01)
    @test maximum(abs, x[1, :] - cospi.(t)) < 1.0e-9
end
