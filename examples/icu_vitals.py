"""Forecast an ICU patient's second day from the first, with 90% intervals.

python examples/icu_vitals.py DATA_DIRECTORY
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pyccnn

LIMITS = {"HR": (20, 250), "MAP": (20, 200), "NIMAP": (20, 200), "Temp": (30, 43)}
low, high = np.array(list(LIMITS.values())).T
path = Path(sys.argv[1]) / "physionet2012" / "vitals_500.csv"
stays = [
    pyccnn.Series(s.t / 60, np.where((s.y < low) | (s.y > high), np.nan, s.y), output_names=LIMITS)
    for s in pyccnn.read_csv(path, outputs=list(LIMITS), id="id")
]
patient, others = stays[1], stays[2:]

fit = pyccnn.fit(others, pyccnn.LatentODE(), pyccnn.Training(precision="float32"))

past, _ = patient.split(at=24)
before, after = np.linspace(past.t[0], 24, 100), np.linspace(24, 48, 100)
levels = [0.05, 0.5, 0.95]
bands = {
    "smoothed": (before, fit.smooth(past, before, quantiles=levels)),
    "forecast": (after, fit.forecast(past, after, quantiles=levels)),
}

figure, panels = plt.subplots(len(LIMITS), sharex=True, figsize=(9, 8), layout="constrained")
for c, (panel, name) in enumerate(zip(panels, LIMITS, strict=True)):
    for label, (t, (lower, median, upper)) in bands.items():
        panel.fill_between(t, lower[:, c], upper[:, c], alpha=0.2)
        panel.plot(t, median[:, c], label=label)
    panel.plot(patient.t, patient.y[:, c], "k.", label="observed")
    panel.set_ylabel(name)
panels[-1].set_xlabel("hours since admission")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
figure.savefig("icu_vitals.png")
