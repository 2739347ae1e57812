import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from pipelines.actors import analyzer, tracing


@pytest.fixture
def batches(monkeypatch):
    """Records so many spans, and returns the size of each export."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    exporter = Mock()
    monkeypatch.setattr(tracing, "_exporter", lambda _: exporter)

    def batches(own, count):
        for _ in range(count):
            own.record("span", f"00-{'1' * 32}-{'2' * 16}-01", 0, {})
        own.provider.shutdown()
        return [len(call.args[0]) for call in exporter.export.call_args_list]

    return batches


@pytest.mark.parametrize(
    ("batch", "variable", "sizes"), [(4, None, [4, 4, 2]), (4, "7", [7, 3]), (None, None, [10])]
)
def test_spans_leave_in_batches_and_the_environment_decides(
    monkeypatch, batches, batch, variable, sizes
):
    if variable:
        monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", variable)
    assert batches(tracing.Tracing(batch), 10) == sizes


def test_an_analyzer_exports_few_spans_at_once(monkeypatch, batches):
    for name, stand_in in {"serve": Mock(), "Gauge": Mock(), "die_if_stalled": AsyncMock()}.items():
        monkeypatch.setattr(analyzer, name, stand_in)

    async def run():
        return batches(analyzer.Analyzer(4, "gram", 0, 2**20).tracing, 300)

    assert max(asyncio.run(run())) == analyzer.SPAN_BATCH
