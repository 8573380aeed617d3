"""The models in discrete time: a TDNN of a driven system, and a WaveNet of many series.

python examples/discrete.py [output.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import pyccnn
from pyccnn.data.simulated import chirp, chirp_system

figure, (upper, lower) = plt.subplots(2, figsize=(9, 6), layout="constrained")

# Learn from a rising sweep, and simulate a falling one.
t = np.arange(0, 50, 0.05)
train, test = chirp_system(t, chirp(0.05, 2, 50)), chirp_system(t[:500], chirp(1.5, 0.1, 25))
tdnn = pyccnn.fit(train, pyccnn.TDNN(window=1.0))
print(f"TDNN: NRMSE {tdnn.score(test, metric='nrmse'):.1e} on the other sweep")
upper.plot(test.t, test.y, color="0.7", linewidth=4, label="true")
upper.plot(test.t, tdnn.simulate(test), label="simulated")
upper.set(title="TDNN in free run", xlabel="time", ylabel="y")

# Daily sales of 100 shops, small and large, with promotions that are known ahead.
rng, days, shops = np.random.default_rng(0), np.arange(154), []
for size in 10 ** rng.uniform(0, 3, 100):
    promotion = 1.0 * (rng.random(len(days)) < 0.1)
    weekly = rng.uniform(3, 6, 7)[days % 7]
    sales = size * (weekly + 3 * promotion + 0.3 * rng.standard_normal(len(days)))
    sales[rng.random(len(days)) < 0.05] = np.nan
    shops.append(pyccnn.Series(days, sales, promotion))
pasts, futures = zip(*(shop.split(at=140) for shop in shops), strict=True)

wavenet = pyccnn.fit(pasts, pyccnn.WaveNet(dilations=(1, 7, 14, 28), horizon=14))
bands = wavenet.forecast(pasts, days[140:], [f.u for f in futures], quantiles=[0.05, 0.5, 0.95])
low, median, high = np.stack(bands, axis=1)
actual_sales = np.array([future.y for future in futures])
is_covered = (low < actual_sales) & (actual_sales < high)
print(f"WaveNet: 90% intervals cover {is_covered[~np.isnan(actual_sales)].mean():.0%}")
lower.plot(days[105:], shops[0].y[105:], ".-", color="0.5", label="sold")
lower.plot(days[140:], median[0], label="median")
lower.fill_between(days[140:], low[0], high[0], alpha=0.3, label="90% interval")
lower.set(title="WaveNet forecast for one shop", xlabel="day", ylabel="sales")

for axes in upper, lower:
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
if len(sys.argv) > 1:
    figure.savefig(sys.argv[1])
else:
    plt.show()
