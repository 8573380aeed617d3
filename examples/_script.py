"""The command line that the examples share."""

import argparse
import inspect
from pathlib import Path


def run_example(main):
    """Expose each argument of `main` as an option. Print what it returns, and save its figure."""
    parser = argparse.ArgumentParser(description=main.__globals__["__doc__"])
    for name, argument in inspect.signature(main).parameters.items():
        if argument.default is argument.empty:
            parser.add_argument(name)
        else:
            default = argument.default
            parser.add_argument(
                f"--{name}", type=type(default), default=default, help=f"({default})"
            )
    default_output = f"{Path(inspect.getfile(main)).stem}.png"
    parser.add_argument("--output", default=default_output, help=f"({default_output})")
    options = vars(parser.parse_args())
    output = options.pop("output")
    results, figure = main(**options)
    for name, value in results.items():
        print(f"{name}: {value:.5g}")
    figure.savefig(output)
    print(f"Saved the plot to {output}")
