from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from analyzers.heads import Heads
from pipelines.analysis.analysis import Analysis
from pipelines.formats.snapshot import Layout, Segment, as_buffer, decode, encode, window_end

HEADS = Heads(
    layers=(3, 7),
    heads=(0, 1, 5),
    key_head_of=(0, 0, 2),
    dim=8,
    scales=(0.35, 1.0),
    soft_caps=(30.0, 0.0),
    alibi_slopes=((0.5, 0.25, 0.125), (0.0, 0.0, 0.0)),
    sinks=((1.0, 2.0, 3.0), (-torch.inf,) * 3),
)
each_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])


def example(dtype, length=9):
    layout = Layout(model="org/modèle", dtype=dtype, heads=HEADS, rotary={"rope_theta": 1e4})
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(length, *HEADS.row_shape, generator=generator).to(layout.torch_dtype)
    rows[0, 0, 0, :2] = torch.tensor([torch.nan, torch.inf])
    return layout, [
        Segment("a", 0, as_buffer(rows[:2]), np.array([5, 2**31 - 1], np.int32), 1, 2, "00-a-b-01"),
        Segment("b", 2**33, as_buffer(rows[2:])),
        Segment("c", 4, None),
        Segment("d", 3, None, resume="old", samples=as_buffer(rows[1:3]), keep="new"),
        Segment("a", 2, as_buffer(rows[:1]), np.array([7]), 2, 3),
    ]


def plain(segments):
    return [
        replace(
            segment,
            rows=segment.rows and segment.rows.to_pybytes(),
            token_ids=None if segment.token_ids is None else segment.token_ids.tolist(),
        )
        for segment in segments
    ]


@each_dtype
def test_a_snapshot_keeps_every_field_and_copies_no_rows(dtype):
    layout, segments = example(dtype)
    assert layout.heads.key_index == [0, 0, 1]  # cached, and no part of the format
    snapshot = encode(layout.to_schema(), segments)
    snapshot.validate(full=True)
    assert Layout.from_schema(snapshot.schema) == layout
    assert plain(decode(snapshot)) == plain(segments)
    rows = layout.tensor(decode(snapshot)[1].rows)
    assert (rows.shape, rows.dtype) == ((7, 2, 5, 8), layout.torch_dtype)
    assert rows.data_ptr() == segments[1].rows.address
    assert [*map(len, snapshot["rows"].chunks)] == [2, 2, 1]  # the first two are adjacent
    [merged] = snapshot.combine_chunks().to_batches()
    assert plain(decode(merged.slice(1))) == plain(segments[1:])


def test_other_data_and_newer_formats_are_refused():
    schema = example("float32")[0].to_schema()
    with pytest.raises(ValueError, match="not a Headwatch snapshot"):
        Layout.from_schema(schema.remove_metadata())
    with pytest.raises(ValueError, match="format 2 is newer than 1: upgrade"):
        Layout.from_schema(schema.with_metadata(schema.metadata | {b"headwatch.version": b"2"}))
    with pytest.raises(ValueError, match=r"be 'float16', 'bfloat16' or 'float32' .*'int8'"):
        Layout(model="", dtype="int8", heads=HEADS)


def test_a_version_1_snapshot_still_opens():
    """The file is never written again: a change that breaks this test needs a new version."""
    sample = Path(__file__).parents[2] / "samples" / "snapshot-v1.arrows"
    snapshot = pa.ipc.open_stream(sample.read_bytes()).read_all()
    layout, segments = Layout.from_schema(snapshot.schema), decode(snapshot)
    heads = Heads((2,), (0, 1), (0, 0), 4, (0.5,), (30.0,), ((0.5, 0.25),), ((1.0, 2.0),))
    assert layout == Layout(
        model="sample", dtype="bfloat16", heads=heads, rotary={"rope_theta": 1e4}
    )
    assert [(s.sequence, s.start, s.token_ids.tolist(), s.step, s.length) for s in segments] == [
        ("a", 0, [11, 12, 13], 1, 3),
        ("a", 3, [14], 2, 4),
    ]
    rows = torch.cat([layout.tensor(segment.rows) for segment in segments]).double()
    assert torch.equal(rows, torch.arange(48.0).double().view(4, 1, 3, 4))
    _, last = Analysis(2, "gram", torch.device("cpu"), 2**20).analyze(snapshot).findings
    exact = torch.linalg.svdvals(rows[:, 0, 1] @ rows[:, 0, 2].T)[:2]
    np.testing.assert_allclose(last.values["singular_values"][0, 1], exact, rtol=1e-3)


def test_a_row_belongs_to_the_first_window_that_ends_after_it():
    for prompt, interval in product([1, 2, 7, 32, 33], [1, 2, 3, 32]):
        ends = [prompt + step - 1 for step in range(1, 200) if step == 1 or step % interval == 0]
        for position in range(150):
            expected = min(end for end in ends if end > position)
            assert window_end(position, prompt, interval) == expected, (position, prompt, interval)
