"""Forecast the second day of ICU stays from the first, with each encoder and a ridge regression.

    python benchmarks/physionet.py DATA_DIRECTORY

Fold k of five tests on every fifth stay. Errors and widths are in standard deviations of the
fold's training stays, pooled over observations, and averaged over the folds. Each fold chooses
its weight decay, and the ridge its penalty, on a quarter of its own training stays.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import pyccnn

LIMITS = {
    "HR": (20, 250),
    "MAP": (20, 200),
    "NIMAP": (20, 200),
    "SysABP": (40, 280),
    "NISysABP": (40, 280),
    "Temp": (30, 43),
    "RespRate": (3, 70),
    "GCS": (3, 15),
}
DAY = 1440
DECAYS = (1e-4, 1e-3)
PENALTIES = (1.0, 10.0, 100.0, 1000.0, 10000.0)


def read_stays(directory):
    """Return the stays sorted by id, each from admission, with out-of-range values as NaN."""
    path = Path(directory) / "physionet2012" / "vitals_500.csv"
    low, high = np.array(list(LIMITS.values())).T
    stays = []
    for stay in sorted(
        pyccnn.read_csv(path, outputs=list(LIMITS), id="id"), key=lambda s: int(s.name)
    ):
        t, y = stay.t, np.where((stay.y < low) | (stay.y > high), np.nan, stay.y)
        if t[0] > 0:
            t, y = np.append(0, t), np.vstack([np.full(len(LIMITS), np.nan), y])
        stays.append(pyccnn.Series(t, y, name=stay.name, output_names=list(LIMITS)))
    return stays


def split_fold(stays, k, fold_count):
    return [stay for i, stay in enumerate(stays) if i % fold_count != k], stays[k::fold_count]


def split_days(stays):
    """Return the first days and the second days of the stays that last beyond one day."""
    return zip(*(stay.split(at=DAY) for stay in stays if stay.t[-1] >= DAY), strict=True)


def compute_mean_and_std(stays):
    y = np.vstack([stay.y for stay in stays])
    return np.nanmean(y, 0), np.nanstd(y, 0)


def compute_scores(train, test, point, low=np.nan, high=np.nan):
    """Return the mean squared error, and the intervals' coverage and mean width."""
    y, std = np.vstack([day.y for day in list(split_days(test))[1]]), compute_mean_and_std(train)[1]
    is_observed = ~np.isnan(y)
    metrics = ((point - y) / std) ** 2, (low <= y) & (y <= high), 0 * y + (high - low) / std
    return [metric[is_observed].mean() for metric in metrics]


def forecast_latent_ode(train, test, setting, *, encoder, seed, intervals=True):
    training = pyccnn.Training(weight_decay=setting, precision="float32")
    fit = pyccnn.fit(train, pyccnn.LatentODE(encoder=encoder), training, seed=seed, progress=False)
    pasts, futures = split_days(test)
    t = [future.t for future in futures]
    point = np.vstack(fit.forecast(pasts, t))
    if not intervals:
        return (point,)
    return point, *np.hstack(fit.forecast(pasts, t, quantiles=[0.05, 0.95]))


def forecast_ridge(train, test, setting, *, intervals=True):
    """Regress each channel on every channel's last, recent and mean value."""
    mean, std = compute_mean_and_std(train)

    def build_features(past):
        row = [1.0]
        for y in ((past.y - mean) / std).T:
            t, y = past.t[~np.isnan(y)], y[~np.isnan(y)]
            row += [y[-1], y[t >= t[-1] - DAY / 4].mean(), y.mean()] if len(y) else [0, 0, 0]
        return row

    def build_design_matrix(stays):
        pasts, futures = split_days(stays)
        x = np.repeat(
            [build_features(past) for past in pasts], [len(day) for day in futures], axis=0
        )
        return x, (np.vstack([day.y for day in futures]) - mean) / std

    (x, y), (x_test, _) = build_design_matrix(train), build_design_matrix(test)
    columns = []
    for values in y.T:
        a, b = x[~np.isnan(values)], values[~np.isnan(values)]
        w = np.linalg.solve(a.T @ a + setting * np.eye(a.shape[1]), a.T @ b)
        half_width = 1.645 * np.std(b - a @ w)
        columns.append(
            [x_test @ w + shift for shift in (0, -half_width, half_width)[: 3 if intervals else 1]]
        )
    return np.moveaxis(columns, 0, 2) * std + mean


def cross_validate(name, stays, method, settings, **options):
    rows, start_time = [], time.perf_counter()
    for k in range(5):
        train, test = split_fold(stays, k, 5)
        inner = split_fold(train, 0, 4)
        setting = min(
            settings,
            key=lambda s: compute_scores(*inner, *method(*inner, s, intervals=False, **options))[0],
        )
        rows.append(compute_scores(train, test, *method(train, test, setting, **options)))
        print(f"  {name}, fold {k}, setting {setting:g}: {np.round(rows[-1], 3)}", flush=True)
    error, coverage, width = np.mean(rows, axis=0)
    print(
        f"{name}: MSE {error:.3f}; 90% intervals cover {coverage:.1%} and are {width:.2f} wide; "
        f"{time.perf_counter() - start_time:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the directory that holds physionet2012/")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    stays = read_stays(arguments.data)
    cross_validate("ridge", stays, forecast_ridge, PENALTIES)
    for encoder in ("ode-rnn", "rnn"):
        cross_validate(
            encoder, stays, forecast_latent_ode, DECAYS, encoder=encoder, seed=arguments.seed
        )


if __name__ == "__main__":
    main()
