"""Default fits that start from a linear estimate: feedthrough, dead time and many outputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import pyccnn
from pyccnn import CCNN, NeuralODE, Series

LEAD = [2, 1], [1, 1]


def make_record(system, seed, sample_count=400, noise=0.01, delay_count=0):
    rng, t = np.random.default_rng(seed), 0.1 * np.arange(sample_count)
    u = np.repeat(rng.uniform(-1, 1, sample_count // 10), 10)
    y = signal.lsim(system, np.pad(u, (delay_count, 0))[:sample_count], t, interp=False)[1]
    return Series(t, y + noise * rng.standard_normal(y.shape), u, "zero")


@pytest.fixture(scope="module")
def lead_fit():
    return pyccnn.fit(make_record(LEAD, 0), CCNN(width=0, readout=0), progress=False)


def test_feedthrough_matches_transfer_function(lead_fit):
    omega, linear = np.array([0.3, 1, 5]), lead_fit.linearize()
    assert linear[3].item() == pytest.approx(2, abs=0.02)
    assert_allclose(linear.response(omega).ravel(), signal.freqresp(LEAD, omega)[1], atol=0.03)


def test_feedthrough_after_warmup_that_ends_at_step(lead_fit):
    test = make_record(LEAD, 1, noise=0)
    assert_allclose(lead_fit.simulate(test, 101)[101:], test.y[101:], atol=0.03)


def test_feedthrough_in_stream(lead_fit):
    test = make_record(LEAD, 1, noise=0)
    predictions = lead_fit.stream().push(test.t, test.u, test.y)
    assert_allclose(predictions[100:], test.y[100:], atol=0.03)


def test_feedthrough_is_saved(lead_fit, tmp_path):
    lead_fit.save(tmp_path / "lead.ccnn")
    test = make_record(LEAD, 1)
    assert pyccnn.load(tmp_path / "lead.ccnn").score(test) == lead_fit.score(test)


def test_feedthrough_from_random_weights():
    model = NeuralODE(width=0, hidden=0, feedthrough=True)
    fit = pyccnn.fit(make_record(LEAD, 0), model, progress=False)
    assert fit.linearize().poles == pytest.approx([-1], abs=0.03)


def test_feedthrough_excludes_output_memory():
    with pytest.raises(pyccnn.SettingError, match="no feedthrough"):
        CCNN(feedthrough=True, output_memory=True)


def test_dead_time():
    train, test = (make_record(([1], [1, 1]), seed, 600, delay_count=30) for seed in (0, 1))
    fit = pyccnn.fit(train, CCNN(width=0, readout=0), progress=False)
    assert fit.score(test, 200, "nrmse") < 0.06


def test_more_outputs_than_states():
    gains = np.linspace(-1, 2, 12)[:, None]
    system = [[0, 1], [-4, -0.4]], [[0], [4]], np.c_[gains, gains**2], 0 * gains
    fit = pyccnn.fit(make_record(system, 0), progress=False)
    test = make_record(system, 1, noise=0)
    assert_allclose(fit.simulate(test, 100)[100:], test.y[100:], atol=0.05)
