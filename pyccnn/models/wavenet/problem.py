"""The protocol's calls for a WaveNet."""

from collections.abc import Sequence

import numpy as np

from pyccnn.data.arrays import Array, Indices
from pyccnn.data.grid import Grid
from pyccnn.engines.messages import Generate
from pyccnn.engines.problem import Problem, Segments
from pyccnn.models.wavenet import scaling
from pyccnn.models.wavenet.model import WaveNetStructure


def build_segments(
    structure: WaveNetStructure,
    grid: Grid,
    origins: Sequence[Indices],
    length: int,
    scale_rows: Sequence[Indices] | None = None,
) -> Segments:
    """Return segments that predict up to `length` samples from each record's `origins`.

    A context holds each output's offset and then scale, from the samples before the origin, or
    before `scale_rows`.
    """
    parts, contexts, field = [], [], structure.receptive_field
    for nodes, rows, ends in zip(grid.rows, origins, scale_rows or origins, strict=True):
        spans = np.stack([rows - field, rows, rows + length - 1])
        parts.append(nodes[0] + np.clip(spans, 0, len(nodes) - 1))
        if structure.rescale:
            contexts.append(np.hstack(scaling.compute_rolling_moments(grid.y[nodes], ends, field)))
        else:
            contexts.append(np.tile(np.repeat([0.0, 1.0], structure.output_count), (len(rows), 1)))
    first, scored, last = np.concatenate(parts, axis=1)
    return Segments(first, scored, last, np.concatenate(contexts), encoded=False)


class WaveNetProblem(Problem):
    """An open WaveNet. Its loss is a sum of pinball losses."""

    def generate_forecast(self, p: Array, block: int, ranks: Array) -> tuple[Array, Array]:
        """Forecast each segment's scored nodes, feeding the outputs back after each `block`.

        An output is its sorted quantiles, interpolated at a fractional index in `ranks`, which
        has shape (nodes, outputs). Return those outputs and the quantiles, which have a last axis
        more, in the grid's units.
        """
        request = Generate(operation="generate", parameters=p, block_size=block, ranks=ranks + 1.0)
        reply = self._send(request)
        counts = self.segments.last - self.segments.scored + 1
        offsets, scales = np.hsplit(np.repeat(self.segments.contexts, counts, axis=0), 2)
        quantiles = offsets[..., None] + scales[..., None] * reply["quantiles"]
        return offsets + scales * reply["outputs"], quantiles
