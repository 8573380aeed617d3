"""Channels with names are matched by name."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plants import compute_zoh_response

import pyccnn
from pyccnn import DataError, Series, Signal, Unknown

T = 0.1 * np.arange(200)
U = np.repeat(np.random.default_rng(0).uniform(-1, 1, (20, 2)), 10, axis=0)
A, B = np.diag([-1.0, -2.0]), np.array([[2.0, -1.0], [0.0, 3.0]])
Y = compute_zoh_response(A, B, [0, 0], T, U)
INPUTS, OUTPUTS = (
    pd.DataFrame(U, columns=["heater", "fan"]),
    pd.DataFrame(Y, columns=["heat", "flow"]),
)
SWAPPED_INPUTS, SWAPPED_OUTPUTS = INPUTS[["fan", "heater"]], OUTPUTS[["flow", "heat"]]
ORDERED, SWAPPED = (
    Series(T, OUTPUTS, INPUTS, "zero"),
    Series(T, SWAPPED_OUTPUTS, SWAPPED_INPUTS, "zero"),
)
EQUATIONS = pyccnn.Equations(
    lambda heat, flow, heater, fan, gain: [gain * heater - fan - heat, 3 * fan - 2 * flow],
    ["heat", "flow"],
    ["heater", "fan"],
    {"gain": Unknown(1)},
)


@pytest.fixture(scope="module")
def fit():
    return pyccnn.fit([ORDERED, SWAPPED], pyccnn.NeuralODE(width=0, hidden=0), progress=False)


@pytest.mark.parametrize(
    "u",
    [
        SWAPPED_INPUTS,
        SWAPPED_INPUTS.rename(columns=str.upper),
        {"fan": U[:, 1], "heater": U[:, 0]},
        {"fan": Signal(T, U[:, 1]), "heater": U[:, 0]},
        [Signal(T, INPUTS["fan"]), INPUTS["heater"]],
        Signal(T, SWAPPED_INPUTS),
        pd.DataFrame(U),
        U,
    ],
    ids=["frame", "upper_case", "dict", "dict_of_signals", "list", "signal", "integers", "array"],
)
def test_input_forms(fit, u):
    assert_allclose(fit.simulate(Series(T, Y, u), 20)[20:], Y[20:], atol=0.01)
    assert_allclose(pyccnn.solve(EQUATIONS, T, u, "zero", parameters={"gain": 2}).y, Y, atol=1e-6)


def test_given_names_select_labelled_columns():
    assert_array_equal(Series(T, u=SWAPPED_INPUTS, input_names=["heater", "fan"]).u, U)
    assert_array_equal(Series(T, u=INPUTS, input_names=["a", "b"]).u, U)


def test_results_follow_order_of_series(fit):
    assert_allclose(fit.simulate(SWAPPED, 20)[20:], SWAPPED.y[20:], atol=0.01)
    assert_allclose(fit.score(SWAPPED), fit.score(ORDERED)[::-1])
    assert (pyccnn.compare([fit], SWAPPED)["rmse"] < 0.01).all()
    figure = fit.plot(SWAPPED)
    assert_array_equal(figure.axes[0].lines[0].get_ydata(), Y[:, 0])
    plt.close(figure)


def test_forecast_and_state(fit):
    past, future = SWAPPED.split(at=T[100])
    for u in INPUTS[100:], dict(SWAPPED_INPUTS[100:]), future.u:
        assert_allclose(fit.forecast(past, future.t, u), future.y, atol=0.01)
    assert_allclose(fit.simulate(future, initial=fit.state(past)), future.y, atol=0.01)
    frame = pd.concat([OUTPUTS, INPUTS], axis=1).set_axis(T)[:9.95]
    assert_allclose(fit.forecast(frame, future.t, dict(SWAPPED_INPUTS[100:])), Y[100:], atol=0.01)


def test_rest_and_linearize(fit):
    state = fit.rest(u={"fan": 0.2, "heater": 0.5})
    y = fit.simulate(Series(T[:2], u=[[0.5, 0.2]] * 2), initial=state)
    assert_allclose(y, [[0.8, 0.3]] * 2, atol=0.01)
    assert_allclose(
        fit.rest(y=pd.Series({"flow": 0.3, "heat": 0.8})).values, state.values, atol=0.02
    )
    with pytest.raises(DataError, match="pump"):
        fit.linearize(u={"pump": 0.2, "heater": 0.5})


def test_stream(fit):
    stream = fit.stream()
    stream.push(T[:100], SWAPPED_INPUTS[:100], SWAPPED_OUTPUTS[:100])
    assert_allclose(stream.forecast(T[100:], dict(SWAPPED_INPUTS[100:])), Y[100:], atol=0.01)
    for row in range(100, 104):
        u = SWAPPED_INPUTS.iloc[row]
        assert_allclose(stream.push(T[row], u if row % 2 else dict(u)), Y[row], atol=0.01)


def test_continued_training(fit):
    continued = pyccnn.fit(
        SWAPPED, training=pyccnn.Training(iterations=1), start=fit, progress=False
    )
    assert continued.score(ORDERED).max() < 0.01


def test_latent_calls():
    model, training = pyccnn.LatentODE(latent=2, units=2, width=2), pyccnn.Training(iterations=1)
    fit = pyccnn.fit(ORDERED, model, training, progress=False)
    assert_array_equal(fit.smooth(SWAPPED, T[:9]), fit.smooth(ORDERED, T[:9])[:, ::-1])
    future_times = T[-1] + T[1:4]
    expected = fit.sample(ORDERED, future_times, 2, U[:3])
    assert_array_equal(fit.sample(ORDERED, future_times, 2, SWAPPED_INPUTS[:3]), expected)


def test_equations_match_channel_names():
    fit = pyccnn.fit(SWAPPED, EQUATIONS, progress=False)
    assert fit.estimates["gain"] == pytest.approx(2)
    assert_allclose(fit.simulate(SWAPPED), SWAPPED.y, atol=1e-5)


def test_equations_match_unknown_names_by_position():
    fit = pyccnn.fit(Series(T, Y, U, "zero", input_names=["q", "n"]), EQUATIONS, progress=False)
    assert fit.estimates["gain"] == pytest.approx(2)
    assert_allclose(fit.simulate(Series(T, u={"n": U[:, 1], "q": U[:, 0]})), Y, atol=1e-5)


@pytest.mark.parametrize("names", [["fan", "pump"], ["fan", "fan"]])
def test_mismatched_names_raise(fit, names):
    u = pd.DataFrame(U, columns=names)
    for call in (
        lambda: fit.simulate(Series(T, Y, u)),
        lambda: fit.forecast(ORDERED, T + 20, u),
        lambda: fit.stream().push(T, u, Y),
        lambda: pyccnn.solve(EQUATIONS, T, u),
        lambda: pyccnn.fit(Series(T, Y, u), EQUATIONS),
        lambda: pyccnn.fit([ORDERED, Series(T, Y, u)]),
    ):
        with pytest.raises(DataError, match=f"'{names[1]}'.*'heater'"):
            call()
