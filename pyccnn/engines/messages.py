"""The types of all requests to Julia. Every key is required, and `server/requests.jl` reads it."""

from collections.abc import Iterable
from typing import Literal, TypedDict

import numpy as np

from pyccnn.data.arrays import Array, Indices


class _SystemFields(TypedDict):
    # From `build_parameter_blocks`. Julia checks its own parameter layout against it.
    parameter_blocks: Indices
    input_count: int


def build_parameter_blocks(shapes: Iterable[tuple[int, int]]) -> Indices:
    """Return a row `(offset, *shape)` for each of the consecutive matrices of `shapes`."""
    blocks, offset = [], 0
    for row_count, column_count in shapes:
        blocks.append((offset, row_count, column_count))
        offset += row_count * column_count
    return np.array(blocks, dtype=np.int64).reshape(-1, 3)


class TransportRequest(_SystemFields):
    kind: Literal["transport"]
    order: int
    windows: Array


def build_transport_request(input_count: int, order: int, windows: Array) -> TransportRequest:
    """Return the system of the inputs' memories. `windows` is ordered by level, then input."""
    return {
        "kind": "transport",
        "parameter_blocks": build_parameter_blocks([]),
        "input_count": input_count,
        "order": order,
        "windows": windows,
    }


class NeuralRequest(_SystemFields):
    kind: Literal["neural"]
    output_count: int
    hidden_count: int
    widths: tuple[int, ...]
    order: int
    window: float
    rate: float
    output_memory: bool
    input_memory: bool
    level_count: int
    degree: int
    duration: float
    learn_window: bool
    readout_width: int
    feedthrough: bool
    network_key: int  # The key of a Lux model, or 0 for the built-in layers.


class LatentRequest(TypedDict):
    kind: Literal["latent"]
    parameter_blocks: Indices
    dynamics: NeuralRequest
    channel_count: int
    decoder_widths: tuple[int, ...]
    log_std_range: float
    unit_count: int
    has_flow: bool
    rate: float
    span: float


class TDNNRequest(_SystemFields):
    kind: Literal["tdnn"]
    output_count: int
    output_lags: int
    input_lags: int
    widths: tuple[int, ...]


class WaveNetRequest(_SystemFields):
    kind: Literal["wavenet"]
    output_count: int
    filters: int
    kernel_size: int
    dilations: tuple[int, ...]
    gated: bool
    residual: bool
    skip: bool
    head: tuple[int, ...]
    quantiles: Array
    teacher_forcing: bool


class ProgramMessage(TypedDict):
    operations: str  # Names, separated by spaces.
    operands: Indices
    numbers: Array
    offsets: Indices  # Row k has the offsets of operation k in `operands` and `numbers`.
    results: Indices


class EquationsRequest(_SystemFields):
    kind: Literal["equations"]
    state_count: int
    context_size: int
    parameter_count: int
    measured_count: int
    initial_program: ProgramMessage
    rhs_program: ProgramMessage
    output_program: ProgramMessage
    peak_ratios: Array  # Empty for a constant absolute tolerance.
    step_budget: int


type SystemRequest = (
    TransportRequest
    | NeuralRequest
    | LatentRequest
    | TDNNRequest
    | WaveNetRequest
    | EquationsRequest
)


class StepControl(TypedDict):
    abstol: float  # 0 for fixed steps.
    reltol: float
    maxiters: int


class EmbeddedIntegrator(StepControl):
    engine: Literal["embedded"]
    name: str


class SciMLIntegrator(StepControl):
    engine: Literal["sciml"]
    algorithm_key: int
    sensealg: str
    limit_step: bool


class NoIntegrator(TypedDict):
    """The empty message of a discrete-time system."""


type IntegratorRequest = EmbeddedIntegrator | SciMLIntegrator | NoIntegrator


class GridMessage(TypedDict):
    t: Array
    inputs: Array
    targets: Array
    weights: Array


class SegmentsMessage(TypedDict):
    first: Indices
    scored: Indices
    last: Indices
    contexts: Array
    encoded: bool


class StreamRequest(TypedDict):
    system: NeuralRequest
    parameters: Array
    windows: Array  # Shape (levels, channels).
    degrees: Indices
    offsets: Array
    scales: Array
    dt: float
    memory_dt: float
    initial_state: Array  # Empty to start from the first observation.


class OpenProblem(TypedDict):
    operation: Literal["open_problem"]
    precision: str
    system: SystemRequest
    integrator: IntegratorRequest
    grid: GridMessage
    segments: SegmentsMessage


class OpenStream(TypedDict):
    operation: Literal["open_stream"]
    stream: StreamRequest
    integrator: IntegratorRequest


class OpenFunction(TypedDict):
    operation: Literal["open_function"]
    code: str


class Close(TypedDict):
    operation: Literal["close"]


class SetSegments(TypedDict):
    operation: Literal["set_segments"]
    segments: SegmentsMessage


class SetDenseOutput(TypedDict):
    operation: Literal["set_dense_output"]
    allowed: bool


class SolveFields(TypedDict):
    parameters: Array
    subset: Indices
    dt: float


class Simulate(SolveFields):
    operation: Literal["simulate"]
    save_indices: Indices


class ComputeLoss(SolveFields):
    operation: Literal["compute_loss", "compute_loss_gradient", "compute_normal_equations"]


class ComputeSegmentGrams(SolveFields):
    operation: Literal["compute_segment_grams"]
    trailing_count: int


class Linearize(TypedDict):
    operation: Literal["linearize", "linearize_outputs"]
    parameters: Array
    x: Array
    u: Array
    t: float


class Generate(TypedDict):
    operation: Literal["generate"]
    parameters: Array
    block_size: int
    ranks: Array


class Push(TypedDict):
    operation: Literal["push"]
    member_ids: Indices
    rows: Array
    update_state: bool


class Evaluate(TypedDict):
    operation: Literal["evaluate"]
    t: Array


type ProblemRequest = (
    OpenProblem
    | SetSegments
    | SetDenseOutput
    | Simulate
    | ComputeLoss
    | ComputeSegmentGrams
    | Linearize
    | Generate
)
type Request = ProblemRequest | OpenStream | Push | OpenFunction | Evaluate | Close
