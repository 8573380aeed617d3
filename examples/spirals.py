"""Learn a family of spirals from noisy, irregular samples, then fill in and extend new ones."""

import matplotlib.pyplot as plt
import numpy as np

import pyccnn

rng = np.random.default_rng(0)


def make_spiral():
    """Return an inward spiral as a function of time, with a random start and direction."""
    radius, phase, direction = rng.uniform(1, 2), rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])

    def position(t):
        angle = phase + direction * t
        return radius * np.exp(-0.08 * t)[:, None] * np.c_[np.cos(angle), np.sin(angle)]

    return position


def sample_record(position, duration, count):
    """Return noisy samples at random times, with a fifth of the coordinates missing."""
    t = np.append(0, np.sort(rng.uniform(0, duration, count - 1)))
    y = position(t) + 0.1 * rng.standard_normal((count, 2))
    return pyccnn.Series(t, np.where(rng.random(y.shape) < 0.2, np.nan, y))


fit = pyccnn.fit([sample_record(make_spiral(), 12, 30) for _ in range(500)], pyccnn.LatentODE())

# Each new spiral is observed until t = 6, and predicted to t = 16: longer than any training record.
truths = [make_spiral() for _ in range(100)]
records = [sample_record(truth, 6, 15) for truth in truths]
smoothing_times, forecast_times = np.linspace(0, 6, 60), np.linspace(6, 16, 100)
smoothed, forecasts = fit.smooth(records, smoothing_times), fit.forecast(records, forecast_times)
for name, t, paths in (
    ("smoothing", smoothing_times, smoothed),
    ("forecast", forecast_times, forecasts),
):
    error = np.sqrt(np.mean([(y - truth(t)) ** 2 for y, truth in zip(paths, truths, strict=True)]))
    print(f"{name} is {error:.3f} from the true spirals; the noise is 0.1")

figure, panels = plt.subplots(1, 3, figsize=(12, 4.4), layout="constrained")
for i, panel in enumerate(panels):
    for draw in fit.sample(records[i], forecast_times, 20, noise=False):
        panel.plot(*draw.T, color="C1", alpha=0.15, linewidth=0.8)
    panel.plot(*truths[i](np.append(smoothing_times, forecast_times)).T, "k:", label="truth")
    panel.plot(*records[i].y.T, "o", color="0.5", label="observed")
    panel.plot(*smoothed[i].T, color="C0", label="smoothed")
    panel.plot(*forecasts[i].T, color="C1", label="forecast, and draws")
    panel.set_aspect("equal", "datalim")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
figure.savefig("spirals.png")
