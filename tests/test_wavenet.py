import dataclasses
import itertools
import os

import numpy as np
import pytest
from plants import assert_close, estimate_jacobian, run_python, simulate_duffing
from scipy.special import expit, ndtri

import pyccnn
from pyccnn import DataError, Series, SettingError, Training, WaveNet
from pyccnn.models.wavenet import scaling
from pyccnn.training import trainer

SMALL_SETTINGS = {
    "filters": 3,
    "dilations": (1, 3, 2),
    "head": (5, 4),
    "quantiles": (0.2, 0.5, 0.9),
}
ARCHITECTURES = [
    dict(zip(("gated", "residual", "skip"), flags, strict=True))
    for flags in itertools.product([False, True], repeat=3)
]


def fit_quietly(data, model, **settings):
    return pyccnn.fit(data, model, Training(**settings), progress=False)


def make_noise_record(sample_count, seed=0, missing_fraction=0.2):
    rng = np.random.default_rng(seed)
    y, u = rng.standard_normal((2, sample_count, 2))
    y[1:][rng.random((sample_count - 1, 2)) < missing_fraction] = np.nan
    return Series(np.arange(sample_count), y, u[:, 0])


def make_random_fit(model, series):
    """Return an unscaled fit with random weights and biases."""
    untrained = fit_quietly(series, model, iterations=0, scale=False)
    perturbation = 0.2 * np.random.default_rng(0).standard_normal(len(untrained.parameters))
    return dataclasses.replace(untrained, parameters=untrained.parameters + perturbation)


def evaluate_reference(fit, y, u):
    """Return the head's quantiles at every sample, from the definition and with no cache."""
    structure = fit.structure
    w = structure.split_parameters(fit.parameters)

    def apply_layer(name, *taps):
        return w[name][0] + np.hstack(taps) @ w[name][1:]

    def shift_rows(x, lag):
        return np.vstack([np.zeros((lag, x.shape[1])), x])[: len(x)]

    current = np.hstack([np.nan_to_num(y), ~np.isnan(y)])
    h = np.hstack([u[:, None], shift_rows(current, 1), current][: 2 + (structure.horizon > 1)])
    h, head_input = apply_layer("entry", h) if structure.residual else h, 0
    for n, d in enumerate(structure.dilations):
        a = apply_layer(
            f"dilated{n}", *(shift_rows(h, j * d) for j in reversed(range(structure.kernel_size)))
        )
        z = (
            np.tanh(a[:, : structure.filter_count]) * expit(a[:, structure.filter_count :])
            if structure.gated
            else a.clip(0)
        )
        h = h + apply_layer(f"residual{n}", z) if f"residual{n}" in w else z
        head_input = head_input + apply_layer(f"skip{n}", z) if structure.skip else h
    for n in range(len(structure.head_widths)):
        head_input = apply_layer(f"dense{n}", head_input).clip(0)
    return apply_layer("output", head_input).reshape(len(y), structure.output_count, -1)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
@pytest.mark.parametrize(("horizon", "kernel_size"), [(1, 2), (4, 3)])
def test_cached_generation_matches_reference(architecture, horizon, kernel_size):
    records = [make_noise_record(90), make_noise_record(50, seed=1), make_noise_record(22, seed=2)]
    model = WaveNet(
        **SMALL_SETTINGS, **architecture, horizon=horizon, kernel_size=kernel_size, rescale=False
    )
    fit = make_random_fit(model, records)
    pasts, futures = zip(
        *(r.split(at) for r, at in zip(records, (3, 30, 9), strict=True)), strict=True
    )
    forecasts = fit.forecast(pasts, [f.t for f in futures], [f.u for f in futures])
    for record, past, forecast in zip(records, pasts, forecasts, strict=True):
        y = np.where(record.t[:, None] <= past.t[-1], record.y, np.nan)
        for k in range(len(past), len(y), horizon):
            y[k : k + horizon] = np.median(evaluate_reference(fit, y, record.u), axis=2)[
                k : k + horizon
            ]
        np.testing.assert_allclose(forecast, y[len(past) :], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
@pytest.mark.parametrize(("horizon", "segments"), [(1, 70), (4, None)])
def test_loss_and_gradient(architecture, horizon, segments, monkeypatch):
    records = [make_noise_record(75), make_noise_record(12, seed=1)]
    fit = make_random_fit(
        WaveNet(**SMALL_SETTINGS, **architecture, horizon=horizon, rescale=False), records
    )
    objectives, q, p = [], np.array(SMALL_SETTINGS["quantiles"]), fit.parameters

    def check_gradient(name, objective, *_, **__):
        windows, grid, losses = objective.problem.segments, objective.problem.grid, []
        objective.subset = objective.subset[::5]
        for scored, last in zip(windows.scored[::5], windows.last[::5], strict=True):
            nodes = np.arange(scored - int(grid.t[scored]), last + 1)
            y = grid.y[nodes]
            inputs = np.where((nodes < scored)[:, None] | (horizon == 1), y, np.nan)
            e = (y[..., None] - evaluate_reference(fit, inputs, grid.u[nodes, 0, 0]))[
                nodes >= scored
            ]
            losses.append(np.nansum([[1], [3]] * (q - (e < 0)) * e * 2 / 3))
        value, gradient = objective.compute_gradient(p)
        assert value * objective._counts[objective.subset].sum() == pytest.approx(sum(losses))
        summed = estimate_jacobian(
            lambda p: objective.problem.compute_loss(p, objective.subset), p, 1e-7
        )
        assert_close(gradient * objective._counts[objective.subset].sum(), summed, 1e-5)
        objectives.append(objective)

    monkeypatch.setattr(trainer, "run_optimizer", check_gradient)
    fit_quietly(records, fit.model, segments=segments, weights=[1, 3], scale=False)
    assert objectives


@pytest.mark.parametrize("horizon", [1, 3])
@pytest.mark.parametrize(("kernel_size", "field"), [(2, 16), (3, 31)])
def test_receptive_field_boundary(horizon, kernel_size, field):
    past = Series(np.arange(60), np.random.default_rng(0).standard_normal(60))
    model = WaveNet(dilations=(1, 2, 4, 8), kernel_size=kernel_size, horizon=horizon)
    fit = make_random_fit(model, past)
    assert model.receptive_field == fit.receptive_field == field

    def forecast(lag):
        return fit.forecast(Series(past.t, past.y + (past.t == 60 - lag)), 60)

    assert forecast(field + 1) == fit.forecast(past, 60) != forecast(field)


def make_sales_records(count, seed):
    """Return weekly patterns of very different scales, with promotions, gaps and known noise."""
    rng, t, records, truths = np.random.default_rng(seed), np.arange(140), [], []
    for scale in 10 ** rng.uniform(-2, 4, count):
        u = 1.0 * (rng.random(len(t)) < 0.15)
        clean = scale * (5 + np.sin(2 * np.pi * t / 7 + rng.uniform(0, 7)) + 2 * u)
        y = clean + 0.2 * scale * rng.standard_normal(len(t))
        records.append(Series(t, np.where(rng.random(len(t)) < 0.1, np.nan, y), u))
        truths.append((clean, scale))
    return records, truths


def test_global_model_generalizes_across_scales():
    model = WaveNet(filters=8, dilations=(7, 14, 28, 1), horizon=7)
    fit = fit_quietly(
        make_sales_records(60, 0)[0], model, iterations=800, batch=32, precision="float32"
    )
    assert fit.model.rescale
    records, truths = make_sales_records(100, 1)
    pasts, futures = zip(*(record.split(at=133) for record in records), strict=True)
    t, u = futures[0].t, [future.u for future in futures]
    points = fit.forecast(pasts, t, u)
    errors = [(y - clean[133:]) / scale for y, (clean, scale) in zip(points, truths, strict=True)]
    assert np.abs(errors).mean() < 0.17
    scaled = Series(pasts[0].t, 1e12 * pasts[0].y, pasts[0].u)
    np.testing.assert_allclose(fit.forecast(scaled, t, u[0]), 1e12 * points[0], rtol=1e-6)
    low, median, high = np.stack(fit.forecast(pasts, t, u, quantiles=[0.1, 0.5, 0.9]), axis=1)
    np.testing.assert_allclose(median, points)
    y = np.array([future.y for future in futures])
    assert ((low < y) & (y < high))[~np.isnan(y)].mean() == pytest.approx(0.8, abs=0.07)


def test_quantiles_match_autoregression():
    rng, y = np.random.default_rng(0), np.zeros(6000)
    for k in range(1, len(y)):
        y[k] = 0.8 * y[k - 1] + rng.standard_normal()
    model = WaveNet(filters=4, dilations=(1,), head=8, horizon=1)
    fit = fit_quietly(Series(np.arange(len(y)), y), model, iterations=400)
    steps, q = np.arange(1, 11), np.array([0.1, 0.5, 0.9])
    bands = fit.forecast(Series([-1, 0], [2.0, 2.0]), steps, quantiles=q)
    std = np.sqrt((1 - 0.64**steps) / 0.36)
    np.testing.assert_allclose(bands, 2 * 0.8**steps + ndtri(q)[:, None] * std, atol=0.4)


def test_rolling_moments_are_causal():
    y = 1e6 + make_noise_record(50).y
    mean, std = scaling.compute_rolling_moments(y, np.arange(10, 51), 8)
    recent = np.array([y[k - 8 : k] for k in range(10, 51)])
    np.testing.assert_allclose(mean, np.nanmean(recent, axis=1), atol=1e-8, rtol=0)
    np.testing.assert_allclose(std, np.nanstd(recent, axis=1), rtol=1e-7)


def test_degenerate_series():
    t = np.arange(60)
    wave = Series(t, 100 + np.sin(t))
    degenerate = [Series(t, 0 * t + 7.0), Series(t, 1.0 * (t > 50)), Series([0], [1.0])]
    fit = fit_quietly([wave, *degenerate, Series(t, np.nan * t)], WaveNet(filters=4), iterations=50)
    assert fit.history.loss[-1] < 2
    np.testing.assert_allclose(fit.forecast(degenerate[0], 60 + t), 7, atol=1e-4)


def test_validation_selects_iterate():
    series, model = (
        make_noise_record(120, missing_fraction=0),
        WaveNet(horizon=1, dilations=(1, 2, 4)),
    )
    test = make_noise_record(300, seed=1, missing_fraction=0)
    selected, last = (fit_quietly(series, model, iterations=150, validation=v) for v in (0.3, 0))
    assert selected.score(test).mean() < 0.9 * last.score(test).mean()


def test_thread_count_invariance():
    code = """
        training = pyccnn.Training(iterations=5, precision="float32")
        series = plants.simulate_duffing(200)
        fit = pyccnn.fit(series, pyccnn.WaveNet(filters=4), training, progress=False)
        print(fit.parameters.tolist())
    """
    one, three = (run_python(code, env=os.environ | {"PYCCNN_THREADS": n}) for n in "13")
    assert one == three


def make_untrained_fit(**settings):
    return fit_quietly(make_noise_record(40), WaveNet(**settings), iterations=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: WaveNet(padding="same"), SettingError, "reads later samples"),
        (lambda: WaveNet(padding="valid"), SettingError, "reads later samples"),
        (lambda: WaveNet(padding="casual"), SettingError, "Did you mean 'causal'"),
        (lambda: WaveNet(dilations=(1, 0)), SettingError, "dilations must be an integer"),
        (lambda: WaveNet(dilations=()), SettingError, "from 1 to 256 layers"),
        (lambda: WaveNet(quantiles=(0.1, 0.9)), SettingError, "must include 0.5"),
        (
            lambda: WaveNet(dilations=(1, 2), horizon=5),
            SettingError,
            "beyond the receptive field of 4",
        ),
        (lambda: make_untrained_fit(filters=1024), SettingError, "parameters; the limit"),
        (lambda: make_untrained_fit(dilations=[2**20]), SettingError, "GiB for each thread"),
        (
            lambda: fit_quietly(simulate_duffing(50, uneven=True), WaveNet()),
            DataError,
            "evenly spaced.*CCNN",
        ),
        (
            lambda: fit_quietly(make_noise_record(40), WaveNet(), optimizer="lm"),
            SettingError,
            "does not support optimizer='lm'",
        ),
        (
            lambda: fit_quietly(make_noise_record(40), WaveNet(), segments=9),
            SettingError,
            "as long as its horizon",
        ),
        (
            lambda: fit_quietly(make_noise_record(40), WaveNet(), validation=0.999),
            DataError,
            "no whole segment for training",
        ),
        (
            lambda: make_untrained_fit().forecast(make_noise_record(9), [10], [0]),
            DataError,
            "steps by 2 after t = 8",
        ),
        (
            lambda: make_untrained_fit().forecast(make_noise_record(9), [9], [0], quantiles=[90]),
            SettingError,
            "between 0 and 1",
        ),
        (
            lambda: make_untrained_fit(quantiles=[0.5]).forecast(
                make_noise_record(9), [9], [0], [0.9]
            ),
            SettingError,
            "median alone",
        ),
        (
            lambda: make_untrained_fit(rescale=True).simulate(make_noise_record(9), warmup=0),
            DataError,
            "needs past outputs",
        ),
    ],
)
def test_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
