"""Run every comparison with another library, in sequence.

    pip install '.[peers]'
    python benchmarks/peers.py [DATA --sysid-python OTHER_VENV/bin/python]

With DATA, jax-sysid is included; `pip install jax-sysid` in a separate environment. DiffEqFlux is
included if the SciML packages are installed. The plot is saved as gradient.png.
"""

import platform
import subprocess
import sys
from pathlib import Path

from pyccnn.engines.sciml import packages

runs = [["gradient_speed.py", "--plot", "gradient.png"]]
runs += [["gradient_speed.py", "--avx2", "--variants", "plain"]] * (platform.machine() == "x86_64")
runs += [["latent_epoch.py"], ["wavenet_step.py"]]
runs += [["sciml_speed.py"]] * (not packages.get_missing_names())
runs += [["time_to_accuracy.py", *sys.argv[1:]]] * (len(sys.argv) > 1)
for script, *arguments in runs:
    print(f"\n{script}", *arguments, flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)
