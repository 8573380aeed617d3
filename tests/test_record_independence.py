"""A record's result is the same alone and in any list."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from plants import make_multisine, simulate_duffing

import pyccnn
from pyccnn import Series, Training

pytestmark = pytest.mark.filterwarnings("ignore::pyccnn.FitWarning")

TRAIN = simulate_duffing(200)
CONTINUOUS = {
    "CCNN": (pyccnn.CCNN(window=1.5, order=4, width=3, hidden=1), Training(iterations=5)),
    "ensemble": (pyccnn.NeuralODE(width=3, hidden=1), Training(iterations=5, restarts=3)),
    "LatentODE": (pyccnn.LatentODE(latent=3, units=3, width=3), Training(iterations=20)),
}
DISCRETE = {
    "TDNN": (pyccnn.TDNN(width=2), Training(iterations=2)),
    "WaveNet": (pyccnn.WaveNet(filters=2, dilations=(1, 2), head=2), Training(iterations=2)),
}


def make_record(seed, sample_count, interval, amplitude):
    t, signal = interval * np.arange(sample_count), make_multisine(seed)
    y = np.where(np.arange(sample_count) % 7 == seed, np.nan, signal(t - 1))
    return Series(t, y, amplitude * signal(t))


@pytest.mark.parametrize("name", CONTINUOUS | DISCRETE)
def test_list_equals_single_records(name):
    fit = pyccnn.fit(TRAIN, *(CONTINUOUS | DISCRETE)[name], progress=False)
    intervals = [0.2, 0.01, 1.5, 0.33] if name in CONTINUOUS else [0.2] * 4
    records = list(
        map(make_record, range(4), [60, 2000, 40, 90], intervals, [1, 1, 2, 40], strict=True)
    )
    for record, y in zip(records, fit.simulate(records, 20), strict=True):
        assert_allclose(y, fit.simulate(record, 20), rtol=0, atol=1e-11)
    if name == "LatentODE":
        for record, y in zip(records, fit.smooth(records, [0.1, 3]), strict=True):
            assert_allclose(y, fit.smooth(record, [0.1, 3]), rtol=0, atol=1e-9)


def test_divergent_member_is_dropped_for_one_record():
    fit = pyccnn.fit(
        TRAIN, pyccnn.NeuralODE(width=0, hidden=0), Training(iterations=0), progress=False
    )

    def make_member(pole):
        parameters = np.zeros_like(fit.parameters)
        fit.structure.split_parameters(parameters)["linear"][1] = pole / fit.model.rate
        return replace(fit, parameters=parameters)

    fit = replace(make_member(-1), other_members=(make_member(-2), make_member(1)))
    short, long = (Series(TRAIN.t[:count], np.ones(count), TRAIN.u[:count]) for count in (10, 200))
    stable, unstable = fit.members[:2], fit.members[2]
    with pytest.raises(pyccnn.DivergenceError):
        unstable.simulate(long, 1)
    actual = fit.simulate([short, long], 1)
    # The median of three members is the one with the pole -1, and that of two is their mean.
    assert_allclose(actual[0], stable[0].simulate(short, 1))
    assert_allclose(actual[1], np.mean([member.simulate(long, 1) for member in stable], axis=0))
