"""`POST /v1/table`: a file's columns, as a table that any route takes."""

from gaussnode.batching.watch import Watch
from gaussnode.engines.protocol import Device
from gaussnode.files.columns import cells_of, values_of
from gaussnode.files.sheet import read_sheet
from gaussnode.operations.estimate import Estimate
from gaussnode.operations.route import Job
from gaussnode.operations.schema import Input
from gaussnode.operations.shapes import Shapes
from gaussnode.settings import Limits
from gaussnode.wire.documents import Document, too_large
from gaussnode.wire.tables import Text

# As operations: finding the layout, which is too slow for the event loop, and reading one byte.
LAYOUT_WORK, BYTE_WORK = 1e8, 200
# In bytes: the copies of the file, Arrow's offset for each cell, and a Python string beside its characters.
COPIES, CELL_BYTES, STRING_BYTES = 5, 8, 64


class FileTable:
    """It is served as an `Operation` is, but its request is a file and no document."""

    path, summary = "table", "Read a CSV file as a table"
    example = "site;flow;temperature\nnorth;1,25;19,5\nsouth;NA;21\n"
    streams, cpu_only = False, True
    plans_slowly = False

    def plan(self, body: bytes, limits: Limits) -> Job:
        # Every cell but the last ends with one of these.
        cells = min(1 + sum(map(body.count, b",;\t| \n\r")), limits.max_result_numbers)
        scratch = COPIES * len(body) + CELL_BYTES * cells + STRING_BYTES * min(cells, limits.max_structure_bytes)
        estimate = Estimate(1, len(body) // 8, cells, LAYOUT_WORK + BYTE_WORK * len(body), scratch // 8)
        return Job(estimate, _columns, (body, limits), Shapes(Input()))

    def run(self, job: Job, device: Device, watch: Watch) -> Document:
        return {"columns": job.work(*job.arguments, watch)}


def _columns(body: bytes, limits: Limits, watch: Watch) -> Document:
    sheet, columns, texts = read_sheet(body, limits, watch.checkpoint), Document(), 0
    for name in sheet.columns:
        columns[name] = values = values_of(sheet, name)
        if isinstance(values, Text):
            if (texts := texts + len(values.levels)) > limits.max_structure_bytes:
                raise too_large(
                    "The file has too many different texts", limits.max_structure_bytes, "max_structure_bytes"
                )
            columns[name] = cells_of(values)
    return columns
