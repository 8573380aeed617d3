"""Forecast the laboratory values of the Mayo Clinic's PBC trial from two years of visits.

python examples/liver_trial.py DATA_DIRECTORY
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import pyccnn

LABS = ["bili", "chol", "albumin", "alk_phos", "ast", "platelet", "protime"]
path = Path(sys.argv[1]) / "pbcseq" / "data.csv"
# The values are positive and skewed, so the model sees their logarithms. Treatment and age at
# entry are constant inputs.
patients = [
    pyccnn.Series(p.t / 365.25, np.log(p.y), p.u, "zero", output_names=LABS)
    for p in pyccnn.read_csv(path, outputs=LABS, inputs=["trt", "age"], id="id")
]
train = [patient for i, patient in enumerate(patients) if i % 4]
test = [patient for patient in patients[::4] if patient.t[-1] > 2]

fit = pyccnn.fit(train, pyccnn.LatentODE())

pasts, futures = zip(*(patient.split(at=2) for patient in test), strict=True)
times, inputs = [future.t for future in futures], [future.u for future in futures]
low, median, high = np.hstack(fit.forecast(pasts, times, inputs, quantiles=[0.05, 0.5, 0.95]))
y = np.vstack([future.y for future in futures])
std = np.nanstd(np.vstack([patient.y for patient in train]), axis=0)


def get_last_values(past):
    return [column[~np.isnan(column)][-1:].tolist() or [np.nan] for column in past.y.T]


carried_forward = np.repeat(
    [np.ravel(get_last_values(past)) for past in pasts], list(map(len, times)), axis=0
)
is_comparable = ~np.isnan(y + carried_forward)
for name, prediction in (("latent ODE", median), ("last value", carried_forward)):
    error = np.mean(((prediction - y) / std)[is_comparable] ** 2)
    print(f"{name}: standardised squared error {error:.3f}")
print(f"the 90% intervals cover {np.mean(((low <= y) & (y <= high))[~np.isnan(y)]):.1%}")

figure, panels = plt.subplots(1, 3, sharey=True, figsize=(11, 3.6), layout="constrained")
for panel, patient, past in zip(panels, test, pasts, strict=False):
    t = np.linspace(2, 10, 50)
    draws = fit.sample(past, t, 30, u=np.tile(past.u[-1], (len(t), 1)), noise=False)
    panel.semilogy(t, np.exp(draws[:, :, 0].T), color="C1", alpha=0.25)
    panel.semilogy(patient.t, np.exp(patient.y[:, 0]), "ko")
    panel.set_xlabel("years")
panels[0].set_ylabel("bilirubin, mg/dl")
figure.savefig("liver_trial.png")
