"""The latent ODE, against closed forms and against families of records with known posteriors."""

import dataclasses

import numpy as np
import pytest
from plants import assert_close, build_transport_matrices, compute_zoh_response
from scipy import stats

import pyccnn
from pyccnn import DataError, LatentODE, Series, SettingError, Solver, Training
from pyccnn.analysis import mixtures
from pyccnn.models.latent.problem import LatentProblem
from pyccnn.training import trainer

NOISE_STD = 0.3
SMALL_MODEL = LatentODE(latent=2, units=4, width=4)
SHORT_TRAINING = Training(iterations=3, batch=8)


def make_decay_records(count, seed=0):
    """Return `y = a exp(-t / 4) (1, -1) + noise` for standard normal `a`, with random gaps."""
    rng, records = np.random.default_rng(seed), []
    for _ in range(count):
        t = np.append(0, np.sort(rng.uniform(0, 6, rng.integers(4, 12))))
        y = rng.standard_normal() * compute_basis(t) + NOISE_STD * rng.standard_normal((len(t), 2))
        records.append(Series(t, np.where(rng.random(y.shape) < 0.3, np.nan, y)))
    return records


def compute_basis(t):
    return np.outer(np.exp(-np.asarray(t) / 4), [1, -1])


def compute_posterior(record, t):
    """Return the mean and the standard deviation of new observations, by Bayes' rule."""
    is_observed = ~np.isnan(record.y)
    basis = compute_basis(record.t)[is_observed] / NOISE_STD
    variance = 1 / (1 + basis @ basis)
    mean = variance * basis @ record.y[is_observed] / NOISE_STD
    return mean * compute_basis(t), np.sqrt(variance * compute_basis(t) ** 2 + NOISE_STD**2)


def fit_quietly(data, model=SMALL_MODEL, training=SHORT_TRAINING, **options):
    return pyccnn.fit(data, model, training, progress=False, **options)


def make_fit_with_weights(model, series, engine="embedded", **weights):
    """Return an unscaled fit whose weights are zero, except for the leading rows of those given."""
    fit = fit_quietly(series, model, Training(iterations=0, scale=False), engine=engine)
    p = np.zeros_like(fit.parameters)
    for name, rows in weights.items():
        fit.structure.split_parameters(p)[f"{name.replace('_', '.')}.linear"][: len(rows)] = rows
    return dataclasses.replace(fit, parameters=p, solver=Solver("Vern7", 1e-11))


@pytest.fixture(scope="module", params=["ode-rnn", "rnn"])
def trained_fit(request):
    model = LatentODE(latent=2, units=8, width=4, encoder=request.param)
    return fit_quietly(make_decay_records(1500), model, Training(iterations=700))


@pytest.fixture(scope="module")
def linear_fit(engine):
    """`z(0) ~ N(2, 0.5²)`, `dz/dt = -z / 4`, `y ~ N(3z + 1, 0.3²)`, independent of the past."""
    return make_fit_with_weights(
        LatentODE(latent=1, rate=1.0, span=10.0),
        Series([0, 1, 2], [1.0, 2.0, 0.0]),
        engine,
        field=[[0], [-0.25]],
        decoder=[[1, 0], [3, 0]],
        level=[[np.log(NOISE_STD)]],
        prior_head=[[2, np.log(0.5)]],
        posterior_head=[[-0.4, np.log(0.2)]],
    )


def build_output_distribution(t, mean, std):
    gain = 3 * np.exp(-np.asarray(t) / 4)
    return stats.norm(mean * gain + 1, np.hypot(std * gain, NOISE_STD))


def test_forecast_and_smooth_match_linear_gaussian(linear_fit):
    past, t, levels = Series([4, 5, 5.5], [1, 2, np.nan]), np.array([6.0, 9.3]), [0.05, 0.5, 0.9]
    basis = 3 * np.exp(-(past.t[:2] - 4) / 4) / NOISE_STD
    variance = 1 / (1 / 0.5**2 + basis @ basis)
    mean = variance * (2 / 0.5**2 + basis @ (past.y[:2] - 1) / NOISE_STD)
    for call, distribution in (
        (
            linear_fit.forecast,
            build_output_distribution(t - 5, 2, 0.5),
        ),  # the prior, from the last observation
        (
            linear_fit.smooth,
            build_output_distribution(t - 4, mean, np.sqrt(variance)),
        ),  # Bayes' rule, from the start
    ):
        np.testing.assert_allclose(call(past, t), distribution.mean(), rtol=1e-6)
        expected = distribution.ppf(np.array(levels)[:, None])
        assert (
            np.abs((call(past, t, quantiles=levels) - expected) / distribution.std()).max() < 0.03
        )


def test_samples_match_linear_gaussian(linear_fit):
    past, distribution = Series([0.0], [np.nan]), build_output_distribution([1, 4], 2, 0.5)
    draws = linear_fit.sample(past, [1, 4], 2000)
    assert stats.kstest(distribution.cdf(draws)[:, 1], "uniform").pvalue > 0.01
    paths = linear_fit.sample(past, [1, 4], 5, noise=False) - 1
    np.testing.assert_allclose(paths[:, 1], paths[:, 0] * np.exp(-3 / 4), rtol=1e-8)
    assert np.array_equal(
        linear_fit.sample(past, [1], 3, seed=1), linear_fit.sample(past, [1], 3, seed=1)
    )
    assert not np.array_equal(
        linear_fit.sample(past, [1], 3, seed=1), linear_fit.sample(past, [1], 3)
    )


def test_loss_is_negative_elbo(linear_fit):
    record, draw = Series([0, 0.7, 1.5, 3.1], [5.0, 6.1, np.nan, 2.9]), 0.8
    solver, engine = linear_fit._select_backend()
    grid, node = linear_fit.layout.build_grid([record]), np.array([0])
    with LatentProblem(engine, linear_fit.structure, grid, solver, 1.0) as problem:
        problem.set_segments(
            problem.build_segments(node, node + 1, node + 3, np.array([[draw]]), True)
        )
        loss = problem.compute_loss(linear_fit.parameters)
    q, p = stats.norm(1.6, 0.1), stats.norm(2, 0.5)
    kl_divergence = q.expect(lambda z: q.logpdf(z) - p.logpdf(z))
    likelihood = (
        build_output_distribution(record.t, 1.6 + 0.1 * draw, 0).logpdf(record.y)[[1, 3]].sum()
    )
    assert loss == pytest.approx(kl_divergence - likelihood, rel=1e-7)


def test_inputs_and_memory_match_matrix_exponential(engine):
    t, u = np.array([0, 1, 2, 2.6, 4, 5]), np.array([0.0, 1, -1, 2, 0.5, 0])
    record = Series(t, [1, 2, 0, 1, 1, 3], u, "zero")
    field = np.array([-0.5, 0.2, -0.3, 0.7, 0.4, 0.1])  # z, its memory, the input's, and the input
    fit = make_fit_with_weights(
        LatentODE(latent=1, rate=1.0, window=2.0, order=2),
        record,
        engine,
        field=np.append(0, field)[:, None],
        decoder=[[0, 0], [1, 0]],
        prior_head=[[2, 0]],
    )
    transport, source = build_transport_matrices(2, 2.0)
    a, b = np.zeros((5, 5)), np.zeros((5, 1))
    a[0], b[0], a[1:3, :1], b[3:] = field[:5], field[5], source, source
    a[1:3, 1:3] = a[3:, 3:] = transport
    input_memory = compute_zoh_response(transport, source, [0, 0], t[:3], u[:, None])[-1]
    expected = compute_zoh_response(a, b, [2, 2, 0, *input_memory], t[2:], u[2:, None])[1:, 0]
    # The input's memory is measured with a coarser solver than the fit's.
    np.testing.assert_allclose(fit.simulate(record, warmup=3)[3:], expected, atol=5e-4)


def test_training_matches_bayes_posterior(trained_fit):
    records, t = (
        [r.split(at=3)[0] for r in make_decay_records(100, seed=1) if r.t[-1] > 3],
        np.array([3.0, 5]),
    )
    for call, times, tolerance in (
        (trained_fit.smooth, t - 2.5, 0.1),
        (trained_fit.forecast, t, 0.25),
    ):
        mean, std = np.moveaxis([compute_posterior(record, times) for record in records], 1, 0)
        assert np.sqrt(np.mean((call(records, times) - mean) ** 2)) < tolerance * mean.std()
        low, high = np.moveaxis(call(records, times, quantiles=[0.05, 0.95]), 1, 0)
        distribution = stats.norm(mean, std)
        assert np.mean(distribution.cdf(high) - distribution.cdf(low)) == pytest.approx(
            0.9, abs=0.04
        )


def test_empty_past_gives_prior(trained_fit):
    empty, t = Series([0.0], np.full((1, 2), np.nan)), [0.5, 3.0]
    draws = trained_fit.sample(empty, t, 2000)
    np.testing.assert_allclose(draws.std(0), compute_posterior(empty, t)[1], rtol=0.15)
    np.testing.assert_allclose(trained_fit.smooth(empty, t), trained_fit.forecast(empty, t))
    np.testing.assert_allclose(trained_fit.smooth(Series([0.0]), t), trained_fit.forecast(empty, t))


def test_missing_channel_is_inferred(trained_fit):
    t = np.arange(5.0)
    record = Series(t, 1.5 * compute_basis(t) * [1, np.nan])
    np.testing.assert_allclose(
        trained_fit.smooth(record, t), compute_posterior(record, t)[0], atol=0.25
    )


def test_prediction_ignores_empty_rows_and_other_times(trained_fit):
    (record,) = make_decay_records(1, seed=2)
    t = np.union1d(record.t, [0.05, 2.2, 6.2])
    y = np.full((len(t), 2), np.nan)
    y[np.isin(t, record.t)] = record.y
    dense_times = np.linspace(0, 9, 91)
    for call, times in ((trained_fit.smooth, dense_times), (trained_fit.forecast, dense_times + 7)):
        np.testing.assert_allclose(call(Series(t, y), times)[20], call(record, times[20])[0], 1e-3)


def test_smooth_with_different_time_origins(trained_fit):
    records = make_decay_records(5, seed=3)
    shifted = [Series(record.t + 100 * i, record.y) for i, record in enumerate(records)]
    times = [np.linspace(-1, 7, 3 + i) for i in range(5)]
    batched = trained_fit.smooth(shifted, [t + 100 * i for i, t in enumerate(times)])
    for record, t, y in zip(records, times, batched, strict=True):
        np.testing.assert_allclose(y, trained_fit.smooth(record, t), atol=1e-6)


def test_smooth_record_longer_than_span():
    t = np.arange(400.0)
    level = np.sin(t / 30)
    record = Series(t, level + 0.2 * np.random.default_rng(0).standard_normal(400))
    fit = fit_quietly(record, dataclasses.replace(SMALL_MODEL, span=20.0), Training(iterations=400))
    assert np.std(fit.smooth(record, t + 0.5) - level) < 0.12
    assert fit.smooth(record, [7.0, 350.0], [0.1, 0.9]).shape == (2, 2)


def test_saved_fit_reproduces_samples(trained_fit, tmp_path):
    trained_fit.save(tmp_path / "latent.ccnn")
    records = make_decay_records(2)
    reloaded = pyccnn.load(tmp_path / "latent.ccnn").sample(records, [1.0, 7.0], 4)
    np.testing.assert_array_equal(reloaded, trained_fit.sample(records, [1.0, 7.0], 4))


@pytest.mark.sciml
@pytest.mark.parametrize(
    "solver", [Solver("Tsit5", 1e-9), Solver("Rodas5P", 1e-9, sensealg="InterpolatingAdjoint")]
)
def test_engine_gradients_agree(solver, monkeypatch):
    gradients = []
    monkeypatch.setattr(
        trainer,
        "run_optimizer",
        lambda _, f, p, *__, **___: gradients.append(f.compute_gradient(p)),
    )
    model, training = dataclasses.replace(SMALL_MODEL, window=3.0, order=2), Training(segments=4)
    fit_quietly(
        make_decay_records(2), model, training, solver=Solver("Vern7", 1e-11), engine="embedded"
    )
    fit_quietly(make_decay_records(2), model, training, solver=solver, engine="sciml")
    assert gradients[1][0] == pytest.approx(gradients[0][0], rel=1e-7)
    assert_close(gradients[1][1], gradients[0][1], 1e-5)


@pytest.mark.sciml
def test_backsolve_with_memory_is_rejected():
    with pytest.raises(pyccnn.SettingError, match="memory"):
        fit_quietly(
            make_decay_records(4),
            LatentODE(window=2.0),
            solver=Solver("Tsit5", sensealg="Backsolve"),
        )


def test_coarse_solver_is_refined(linear_fit):
    past, t = Series([0.0], [1.0]), [2.0, 6.0]
    np.testing.assert_allclose(
        linear_fit.forecast(past, t, solver="Euler"), linear_fit.forecast(past, t), 0.02
    )


def test_divergence_reports_series_and_time():
    record = Series([0, 1, 2], [1.0, 2.0, 0.0])
    model = LatentODE(latent=1, rate=1.0)
    fit = make_fit_with_weights(model, record, field=[[1], [1]], decoder=[[0, 0], [1, 0]])
    with pytest.raises(pyccnn.DivergenceError, match="series 0 diverges at t = 40"):
        fit.forecast([record, record], [3.0, 40.0])


def test_max_seconds_returns_trained_model():
    fit = fit_quietly(
        make_decay_records(50), training=Training(iterations=10**8, batch=8, max_seconds=1.5)
    )
    assert fit.history.stopped == "out of time"
    assert fit.history.loss.min() < fit.history.loss[0] - 0.2


def test_validation_records_do_not_affect_gradient(monkeypatch):
    gradients = []
    monkeypatch.setattr(
        trainer,
        "run_optimizer",
        lambda _, f, p, *__, **___: gradients.append(f.compute_gradient(p)),
    )
    records, model = make_decay_records(10), dataclasses.replace(SMALL_MODEL, rate=0.5)
    training = Training(validation=0.2, scale=False, segments=5)
    for changed in (None, 8, 7):
        fit_quietly(
            [Series(r.t, r.y + (i == changed)) for i, r in enumerate(records)], model, training
        )
    assert gradients[0][0] == gradients[1][0] != gradients[2][0]


def test_mixture_quantile_inverts_cdf():
    rng = np.random.default_rng(0)
    means, stds = 5 * rng.standard_normal((4, 50)), np.exp(rng.uniform(-5, 1, (4, 50)))
    for level in (0.01, 0.3, 0.95):
        x = mixtures.compute_quantile(means, stds, level)
        np.testing.assert_allclose(stats.norm(means, stds).cdf(x).mean(0), level, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda *_: LatentODE(encoder="odernn"), SettingError, "Did you mean 'ode-rnn'"),
        (lambda *_: LatentODE(latent=0), SettingError, "latent must be"),
        (lambda *_: LatentODE(units=None), SettingError, "units cannot be None"),
        (lambda _, r: fit_quietly(r, LatentODE(units=1024)), SettingError, "parameters; the limit"),
        (lambda _, r: fit_quietly(r, LatentODE(rate=1e6)), SettingError, "radians; the limit"),
        (
            lambda _, r: fit_quietly(r, training=Training(optimizer="lm")),
            SettingError,
            "optimizer='lm'",
        ),
        (
            lambda _, r: fit_quietly(r, training=Training(weights=[2])),
            SettingError,
            "not support weights",
        ),
        (
            lambda _, r: fit_quietly(r, training=Training(restarts=2)),
            SettingError,
            "not support restarts",
        ),
        (lambda fit, r: fit.smooth(r, [1.0], quantiles=[5, 95]), SettingError, "between 0 and 1"),
        (lambda fit, r: fit.smooth(r, [2.0, 1.0]), DataError, "not sorted"),
        (lambda fit, r: fit.smooth([r, r], [[1.0]] * 3), DataError, "each of the 2 series"),
        (lambda fit, r: fit.sample(r, [1.0], 0), SettingError, "count must be"),
        (lambda fit, r: fit.sample(r, np.arange(1e4), 10**6), SettingError, "the limit is"),
        (lambda fit, r: fit.sample(r, [1.0], u=[1.0]), DataError, "start after the series"),
        (
            lambda fit, r: fit.simulate(r, initial=pyccnn.State(np.ones(1))),
            SettingError,
            "not support initial",
        ),
    ],
)
def test_invalid_arguments(call, error, message):
    record = Series([0, 1, 2], [1.0, 2.0, 0.0])
    with pytest.raises(error, match=message):
        call(fit_quietly(record), record)
