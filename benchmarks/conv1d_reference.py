"""Print the values of PyTorch's `Conv1d` that the Julia tests compare with. It needs torch.

python benchmarks/conv1d_reference.py > julia/CCNN/test/conv1d.txt
"""

import itertools
import warnings

import torch

INPUTS, FILTERS, LENGTH = 2, 3, 9


def make_test_tensor(rate, *shape):
    """Return `sin(rate * n²)` for n = 1, 2, ..., with the first index fastest as in Julia."""
    n = torch.arange(1, 1 + torch.Size(shape).numel(), dtype=torch.float64)
    return torch.sin(rate * n**2).reshape(shape[::-1]).permute(*reversed(range(len(shape))))


def flatten_column_major(array):
    return array.permute(*reversed(range(array.ndim))).flatten().tolist()


def main():
    warnings.simplefilter("ignore")  # PyTorch warns that an even kernel needs a padded copy
    print(f"# From benchmarks/conv1d_reference.py, with PyTorch {torch.__version__}.")
    for padding, (taps, dilation) in itertools.product(
        ("causal", "same", "valid"), [(2, 3), (3, 2)]
    ):
        mode = "valid" if padding == "causal" else padding
        layer = torch.nn.Conv1d(INPUTS, FILTERS, taps, dilation=dilation, padding=mode).double()
        weights = {
            "bias": make_test_tensor(0.3, FILTERS),
            "weight": make_test_tensor(0.7, FILTERS, INPUTS, taps),
        }
        layer.load_state_dict(weights)
        x = make_test_tensor(1.1, INPUTS, LENGTH).requires_grad_()
        y = layer(torch.nn.functional.pad(x, ((padding == "causal") * (taps - 1) * dilation, 0)))
        y.backward(make_test_tensor(1.9, *y.shape))
        print(padding, taps, dilation)
        for values in (
            flatten_column_major(y),
            flatten_column_major(x.grad),
            flatten_column_major(layer.bias.grad) + flatten_column_major(layer.weight.grad),
        ):
            print(*(f"{value:.13g}" for value in values))


if __name__ == "__main__":
    main()
