# The forced van der Pol oscillator, solved by OrdinaryDiffEq 7.1.1 in Float64.
const OSCILLATOR = FunctionSystem(
    (x, _, t) -> [x[2], (1 - x[1]^2) * x[2] - x[1] + sin(2t)],
    2;
    jacobian = x -> [0 1; -2x[1] * x[2] - 1 1 - x[1]^2],
)
const STATE_AT_2 = [0.31002929382291766, -1.062706479220162]
const FIXED_STEP_CASES = [
    ("Euler", 0.25, [0.24744457644203705, -0.9945105295577624]),
    ("Euler", 0.125, [0.2914951288272825, -1.009785368894984]),
    ("Midpoint", 0.25, [0.33760542015808326, -1.028256486977126]),
    ("Midpoint", 0.125, [0.31779774250020765, -1.0540465826741754]),
    ("Heun", 0.25, [0.29701651471019064, -1.070938405747039]),
    ("Heun", 0.125, [0.30711685234199027, -1.064844904251896]),
    ("RK4", 0.25, [0.3102081159030687, -1.0626712520841382]),
    ("RK4", 0.125, [0.310038960683173, -1.0627060282692757]),
    ("BS3", 0.25, [0.3115574121460749, -1.0623784936041942]),
    ("BS3", 0.125, [0.31020845349214055, -1.0626942195318403]),
    ("DP5", 0.25, [0.310034319234852, -1.062704024704067]),
    ("DP5", 0.125, [0.310029360699458, -1.0627064481610982]),
    ("Tsit5", 0.25, [0.3100291828350486, -1.0627060847292378]),
    ("Tsit5", 0.125, [0.3100292799586812, -1.0627064877349897]),
    ("Vern7", 0.25, [0.3100292843386294, -1.0627064882512856]),
    ("Vern7", 0.125, [0.31002929380872274, -1.0627064792444323]),
]
const ADAPTIVE_CASES = [
    ("BS3", 0.0001, 759, 0.000886),
    ("BS3", 1.0e-6, 3507, 1.38e-6),
    ("BS3", 1.0e-8, 16284, 4.32e-9),
    ("DP5", 0.0001, 489, 0.00341),
    ("DP5", 1.0e-6, 1053, 2.04e-5),
    ("DP5", 1.0e-8, 2109, 1.27e-7),
    ("Tsit5", 0.0001, 441, 0.000655),
    ("Tsit5", 1.0e-6, 993, 6.04e-6),
    ("Tsit5", 1.0e-8, 2403, 1.91e-8),
    ("Vern7", 0.0001, 622, 0.000533),
    ("Vern7", 1.0e-6, 1042, 2.77e-6),
    ("Vern7", 1.0e-8, 1772, 5.89e-9),
]

function solve_oscillator(stop, name; keywords...)
    x, evaluation_count = solve(OSCILLATOR, [1.0, 0], [0.0, stop], name; keywords...)
    return x[:, end], evaluation_count
end

@testset "$name at dt = $dt agrees with OrdinaryDiffEq" for (name, dt, expected) in FIXED_STEP_CASES
    @test maximum(abs, solve_oscillator(2, name; dt)[1] - expected) < 1.0e-12
end

@testset "$name has order $order" for (name, order, steps) in (
        ("Euler", 1, 4096),
        ("Midpoint", 2, 4096),
        ("Heun", 2, 4096),
        ("TRBDF2", 2, 4096),
        ("BS3", 3, 1024),
        ("RK4", 4, 1024),
        ("DP5", 5, 256),
        ("Tsit5", 5, 1024),
        ("Vern7", 7, 128),
    )
    system = FunctionSystem((x, _, t) -> x * cos(t), 1; jacobian = _ -> zeros(1, 1))
    error(n) = abs(solve(system, [1.0], [0.0, 20], name; dt = 20 / n)[1][end] - exp(sin(20)))
    @test log2(error(steps) / error(2steps)) ≈ order atol = 0.2
end

const STATE_AT_20 = solve_oscillator(20, "Vern7"; dt = 0.005)[1]

@testset "adaptive $name at $tolerance matches OrdinaryDiffEq's cost" for (
        name,
        tolerance,
        evaluation_count,
        error,
    ) in ADAPTIVE_CASES
    x, count = solve_oscillator(20, name; tolerance)
    @test count < 1.25evaluation_count
    @test maximum(abs, x - STATE_AT_20) < 4error
end

@testset "adaptive $name converges with its tolerance" for name in keys(TABLEAUS)
    loose, tight = (
        maximum(abs, solve_oscillator(2, name; tolerance)[1] - STATE_AT_2)
        for tolerance in (1.0e-4, 1.0e-8)
    )
    @test tight < min(loose / 50, 1.0e-3)
end

@testset "a polynomial input has its closed form" begin
    t = [0, 0.3, 1.0, 2.5]
    h = [diff(t); 0]
    u = reshape([t.^2 2t .* h h.^2]', 3, 1, :)
    x, _ = solve(
        FunctionSystem((x, u, _) -> [u[1], x[1]], 2; input_count = 1),
        zeros(2),
        t,
        "RK4";
        u = collect(u),
    )
    @test x ≈ [t.^3 / 3 t.^4 / 12]' atol = 1.0e-13
end

@testset "$name restarts its first stage at a jump" for name in ("BS3", "Tsit5")
    levels = [1.0, -2, 5, 0]
    integrator = FunctionSystem((_, u, _) -> u, 1; input_count = 1)
    x, _ = solve(
        integrator,
        [0.0],
        collect(0.0:3),
        name;
        u = reshape(levels, 1, 1, :),
        tolerance = 1.0e-3,
    )
    @test vec(x) ≈ [0, 1, -1, 4] atol = 1.0e-13
end

@testset "TRBDF2 takes long steps on a stiff system" begin
    stiff = FunctionSystem(
        (x, _, t) -> [-1.0e6 * (x[1] - cos(t)) - sin(t)],
        1;
        jacobian = _ -> fill(-1.0e6, 1, 1),
    )
    x, evaluation_count = solve(stiff, [2.0], [0.0, 5], "TRBDF2"; tolerance = 1.0e-6)
    @test x[end] ≈ cos(5) atol = 1.0e-5
    @test evaluation_count < 1000
end

@testset "finite-time blow-up gives NaN" begin
    x, _ = solve(
        FunctionSystem((x, _, _) -> x.^2, 1),
        [1.0],
        [0, 0.5, 2, 3],
        "Tsit5";
        tolerance = 1.0e-8,
    )
    @test x[2] ≈ 2 rtol = 1.0e-6
    @test all(isnan, x[3:4])
end
