"""Linear estimates of known systems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

from pyccnn import DataError, Series, Signal
from pyccnn.data.layout import Layout
from pyccnn.estimation.linear import estimate_linear_models

RESONANT = [0.25], [1, 0.2, 0.25]
FIRST_ORDER = [1], [10, 1]


def make_staircase(rng, sample_count, width=10):
    return np.repeat(rng.uniform(-1, 1, sample_count // width + 1), width)[:sample_count]


def simulate_plant(plant, u, step=1.0, hold="zero"):
    return signal.lsim(plant, u, step * np.arange(len(u)), interp=hold == "linear")[1]


def make_record(plant, seed=0, sample_count=400, noise=0.003, delay=0):
    rng = np.random.default_rng(seed)
    u = make_staircase(rng, sample_count)
    y = simulate_plant(plant, np.append(np.zeros(delay), u)[:sample_count])
    return Series(np.arange(sample_count), y + noise * rng.standard_normal(sample_count), u)


def estimate_models(*records, **options):
    layout = Layout.from_records(records)
    return layout, estimate_linear_models(layout.build_grid(records), **options)


def assert_frequency_response(layout, model, plant, rtol=0.02):
    s = 1j * np.array([0.05, 0.2, 0.5])
    states = np.linalg.solve(
        s[:, None, None] * layout.interval * np.eye(model.order) - model.A, model.B
    )
    actual = (model.C @ states + model.D)[:, 0, 0] * layout.scales[0] / layout.scales[-1]
    assert_allclose(actual, np.polyval(plant[0], s) / np.polyval(plant[1], s), rtol=rtol)


def forecast_outputs(layout, model, record, start):
    grid = layout.build_grid([record])
    grid.y[grid.rows[0][start] :] = np.nan
    y = model.estimate_states(grid) @ model.C.T + grid.u[:, :, 0] @ model.D.T + model.offset
    return layout.unscale_outputs(y)[grid.rows[0][start:]]


@pytest.mark.parametrize("hold", ["zero", "linear"])
def test_model_is_exact_for_hold(hold):
    rng, t = np.random.default_rng(0), np.arange(400.0)
    u = rng.standard_normal(400)
    y = simulate_plant(RESONANT, u, hold=hold) + 0.001 * rng.standard_normal(400)
    layout, (model, *_) = estimate_models(Series(t, y, Signal(t, u, hold)))
    assert_frequency_response(layout, model, RESONANT, rtol=0.003)
    assert (model.order, model.D.any(), model.dead_times.any()) == (2, False, False)
    assert model.validation_error == pytest.approx(0.001 / y.std(), rel=0.3)


def test_noise_free_record():
    layout, (model, *_) = estimate_models(make_record(RESONANT, noise=0))
    assert model.order == 2
    assert_frequency_response(layout, model, RESONANT, rtol=1e-4)


def test_feedthrough():
    plant = [20, 1], [10, 1]
    layout, (model, *_) = estimate_models(make_record(plant))
    assert_frequency_response(layout, model, plant)
    assert not any(m.D.any() for m in estimate_models(make_record(plant), feedthrough=False)[1])


def test_dead_time():
    record = make_record(FIRST_ORDER, sample_count=800, delay=80)
    layout, (model, *alternatives) = estimate_models(record)
    assert_array_equal(model.dead_times, [80])
    assert_frequency_response(layout, model, FIRST_ORDER)
    assert any(not m.dead_times.any() for m in alternatives)
    test = make_record(FIRST_ORDER, seed=1, noise=0, delay=80)
    assert_allclose(forecast_outputs(layout, model, test, 200)[:, 0], test.y[200:], atol=0.01)
    assert not estimate_models(record, allow_dead_time=False)[1][0].dead_times.any()


def test_integrator_with_offset_input():
    plant = [0.1], [5, 1, 0]
    record = make_record(plant)
    layout, (model, *_) = estimate_models(record)
    assert_frequency_response(layout, model, plant)
    test = make_record(plant, seed=1, noise=0)
    assert_allclose(forecast_outputs(layout, model, test, 200)[:, 0], test.y[200:], atol=0.03)
    assert np.linalg.eigvals(estimate_models(record, stable=True)[1][0].A).real.max() < 0


def test_unstable_plant_in_closed_loop():
    rng, growth = np.random.default_rng(0), np.exp(0.1)
    reference, u, y, x = make_staircase(rng, 600), np.zeros(600), np.zeros(600), 0.0
    for k in range(600):
        y[k] = x + 0.01 * rng.standard_normal()
        u[k] = reference[k] - 0.4 * y[k]
        x = growth * x + (growth - 1) / 0.1 * u[k]
    t = np.arange(600.0)
    layout, (model, *_) = estimate_models(Series(t, y, Signal(t, u, "zero")))
    assert np.linalg.eigvals(model.A).real.max() == pytest.approx(0.1, rel=0.05)
    assert_frequency_response(layout, model, ([1], [1, -0.1]), rtol=0.05)


def test_single_early_step():
    u, plant = 1.0 * (np.arange(200) >= 10), ([2], [300, 40, 1])
    y = simulate_plant(plant, u) + 0.01 * np.random.default_rng(0).standard_normal(200)
    layout, (model, *_) = estimate_models(Series(np.arange(200), y, u))
    later = Series(
        np.arange(200),
        simulate_plant(plant, np.roll(u, 50) * (np.arange(200) >= 60)),
        1.0 * (np.arange(200) >= 60),
    )
    assert_allclose(forecast_outputs(layout, model, later, 40)[:, 0], later.y[40:], atol=0.05)


def test_uneven_times_missing_outputs_and_several_records():
    rng, records = np.random.default_rng(0), []
    for _ in range(3):
        u = make_staircase(rng, 1200, width=40)
        rows = 4 * np.arange(50, 300) + rng.integers(4, size=250)
        y = simulate_plant(RESONANT, u, step=0.25)[rows] + 0.003 * rng.standard_normal(250)
        y[rng.random(250) < 0.1] = np.nan
        records.append(Series(rows / 4, y, Signal(np.arange(301), np.append(u[::4], 0), "zero")))
    layout, (model, *_) = estimate_models(*records)
    assert_frequency_response(layout, model, RESONANT, rtol=0.05)


def test_oscillation_without_inputs():
    t = np.arange(300.0)
    clean = np.c_[3 + np.sin(0.3 * t), np.cos(0.3 * t + 1)]
    y = clean + 0.05 * np.random.default_rng(0).standard_normal((300, 2))
    layout, (model, *_) = estimate_models(Series(t[:250], y[:250]))
    assert_allclose(forecast_outputs(layout, model, Series(t, y), 250), clean[250:], atol=0.05)


def test_states_are_causal_and_scaled():
    rng = np.random.default_rng(0)
    record = Series(np.arange(500), signal.lfilter([1], [1, -0.9], rng.standard_normal(500)))
    layout, (model, *_) = estimate_models(record)
    grid = layout.build_grid([record])
    states = model.estimate_states(grid)
    assert_allclose(states @ model.C.T + model.offset, grid.y, atol=0.1)
    assert_allclose(states.std(0), 1, atol=0.3)
    changed = model.estimate_states(grid.with_outputs(grid.y + (grid.t >= 300)[:, None]))
    assert_array_equal(changed[:300], states[:300])
    assert np.abs(changed[300] - states[300]).max() > 0.5


def test_poles_are_limited_for_short_dead_time():
    record = make_record(FIRST_ORDER, delay=2)
    layout, models = estimate_models(record, max_order=6)
    for model in models:
        assert model.order <= 6
        assert np.abs(np.linalg.eigvals(model.A)).max() <= np.pi + 1e-9
    assert_allclose(
        forecast_outputs(layout, models[0], record, 200)[:, 0], record.y[200:], atol=0.03
    )


def test_too_few_samples():
    with pytest.raises(DataError, match="more consecutive samples"):
        estimate_models(Series([0, 1, 2], [0.0, 1.0, 3.0], [1.0, 2.0, 0.0]))
