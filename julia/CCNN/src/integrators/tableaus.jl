"""
A Runge-Kutta method. Stage `i` is at `x + h Σⱼ a[j, i] kⱼ` and time `c[i]`; the step is
`h Σ b[i] kᵢ`, and its error estimate `h Σ e[i] kᵢ` shrinks as `h^estimate_order`.

Stages past `length(b)` are used only by the estimate, so fixed steps skip them. If
`first_same_as_last`, the last stage is the next step's first.

At the fraction `σ` of a step before its end, the state is the end plus
`h Σ dense[i, d] kᵢ σᵈ`. A method with no such interpolant has an empty `dense`.
"""
struct Tableau{T}
    estimate_order::Int
    a::Matrix{T}
    b::Vector{T}
    c::Vector{T}
    e::Vector{T}
    dense::Matrix{T}
    first_same_as_last::Bool
    implicit::Bool
end

"""
Hermite's cubic through a step's ends, plus `σ² (1 - σ)² h Σ quartic_weights[i] kᵢ`, in powers of
`σ`.
"""
function build_interpolant(b, quartic_weights)
    first = eachindex(quartic_weights) .== 1
    last = eachindex(quartic_weights) .== length(quartic_weights)
    return [[b; 0] first last quartic_weights] * [0 -3 2 0; 0 1 -1 0; -1 2 -1 0; 0 1 -2 1]
end

"`rows` are those of the Butcher matrix from the second on, up to their last nonzero entry."
function Tableau(; estimate_order, rows, b, e, quartic_weights = nothing)
    a = zeros(length(rows) + 1, length(rows) + 1)
    for (i, row) in enumerate(rows)
        a[eachindex(row), i + 1] = row
    end
    c = min.(vec(sum(a; dims = 1)), 1)
    implicit = any(i -> a[i, i] != 0, eachindex(c))
    dense = quartic_weights === nothing ? zeros(0, 0) : build_interpolant(b, quartic_weights)
    first_same_as_last = !implicit && rows[end] == b
    return Tableau{Float64}(estimate_order, a, b, c, e, dense, first_same_as_last, implicit)
end

Tableau{T}(t::Tableau) where {T} = Tableau{T}(
    t.estimate_order,
    t.a,
    t.b,
    t.c,
    t.e,
    t.dense,
    t.first_same_as_last,
    t.implicit,
)

"A method whose last stage is at the step's end."
build_tableau_with_final_stage(b; rows, keywords...) = Tableau(;
    rows = [rows..., b],
    b,
    keywords...,
)

const TABLEAUS = Dict(
    "Euler" => build_tableau_with_final_stage(
        [1.0];
        estimate_order = 2,
        rows = [],
        e = [-1 / 2, 1 / 2],
    ),
    "Midpoint" => Tableau(; estimate_order = 2, rows = [[1 / 2]], b = [0.0, 1], e = [-1.0, 1]),
    "Heun" => Tableau(;
        estimate_order = 2,
        rows = [[1.0]],
        b = [1 / 2, 1 / 2],
        e = [-1 / 2, 1 / 2],
    ),
    # The classical method, with Zonneveld's fifth stage for the estimate.
    "RK4" => Tableau(;
        estimate_order = 4,
        rows = [[1 / 2], [0, 1 / 2], [0, 0, 1.0], [5 / 32, 7 / 32, 13 / 32, -1 / 32]],
        b = [1 / 6, 1 / 3, 1 / 3, 1 / 6],
        e = [2 / 3, -2, -2, -2, 16 / 3],
    ),
    # Bogacki and Shampine (1989).
    "BS3" => build_tableau_with_final_stage(
        [2 / 9, 1 / 3, 4 / 9];
        estimate_order = 3,
        rows = [[1 / 2], [0, 3 / 4]],
        e = [-5 / 72, 1 / 12, 1 / 9, -1 / 8],
        quartic_weights = zeros(4),
    ),
    # Dormand and Prince (1980), with Shampine's interpolant (1986).
    "DP5" => build_tableau_with_final_stage(
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84];
        estimate_order = 5,
        rows = [
            [1 / 5],
            [3 / 40, 9 / 40],
            [44 / 45, -56 / 15, 32 / 9],
            [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
            [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        ],
        e = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40],
        quartic_weights = [
            -1.1270175653862835,
            0,
            2.675424484351598,
            -5.685526961588504,
            3.5219323679207912,
            -1.7672812570757455,
            2.382468931778144,
        ],
    ),
    # Tsitouras (2011).
    "Tsit5" => build_tableau_with_final_stage(
        [
            0.09646076681806523,
            0.01,
            0.4798896504144996,
            1.379008574103742,
            -3.290069515436081,
            2.324710524099774,
        ];
        estimate_order = 5,
        rows = [
            [0.161],
            [-0.008480655492356989, 0.335480655492357],
            [2.8971530571054935, -6.359448489975075, 4.3622954328695815],
            [5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525],
            [
                5.86145544294642,
                -12.92096931784711,
                8.159367898576159,
                -0.071584973281401,
                -0.028269050394068383,
            ],
        ],
        e = [
            -0.001780011052225777,
            -0.0008164344596567469,
            0.007880878010261995,
            -0.1447110071732629,
            0.5823571654525552,
            -0.45808210592918697,
            1 / 66,
        ],
        quartic_weights = [
            -1.0530884977290216,
            0.1017,
            2.490627285651253,
            -16.548102889244902,
            47.37952196281928,
            -34.87065786149661,
            2.5,
        ],
    ),
    # Verner's "most efficient" 7(6) pair (2010).
    "Vern7" => Tableau(;
        estimate_order = 7,
        rows = [
            [0.005],
            [-1.07679012345679, 1.185679012345679],
            [0.04083333333333333, 0, 0.1225],
            [0.6389139236255726, 0, -2.455672638223657, 2.272258714598084],
            [-2.6615773750187572, 0, 10.804513886456137, -8.3539146573962, 0.820487594956657],
            [
                6.067741434696772,
                0,
                -24.711273635911088,
                20.427517930788895,
                -1.9061579788166472,
                1.006172249242068,
            ],
            [
                12.054670076253203,
                0,
                -49.75478495046899,
                41.142888638604674,
                -4.461760149974004,
                2.042334822239175,
                -0.09834843665406107,
            ],
            [
                10.138146522881808,
                0,
                -42.6411360317175,
                35.76384003992257,
                -4.3480228403929075,
                2.0098622683770357,
                0.3487490460338272,
                -0.27143900510483127,
            ],
            [
                -45.030072034298676,
                0,
                187.3272437654589,
                -154.02882369350186,
                18.56465306347536,
                -7.141809679295079,
                1.3088085781613787,
            ],
        ],
        b = [
            0.04715561848627222,
            0,
            0,
            0.25750564298434153,
            0.26216653977412624,
            0.15216092656738558,
            0.4939969170032485,
            -0.29430311714032503,
            0.08131747232495111,
        ],
        e = [
            0.002547011879931045,
            0,
            0,
            -0.00965839487279575,
            0.04206470975639691,
            -0.0666822437469301,
            0.2650097464621281,
            -0.29430311714032503,
            0.08131747232495111,
            -0.02029518466335628,
        ],
    ),
    # A trapezoidal stage, then a BDF2 stage; L-stable. Hosea and Shampine (1996).
    "TRBDF2" => build_tableau_with_final_stage(
        [√2 / 4, √2 / 4, 1 - √2 / 2];
        estimate_order = 3,
        rows = [[1 - √2 / 2, 1 - √2 / 2]],
        e = [(1 - √2) / 3, 1 / 3, (√2 - 2) / 3],
    ),
)
