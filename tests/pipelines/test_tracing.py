from unittest.mock import Mock

import pytest

from pipelines import tracing


@pytest.mark.parametrize(
    ("batch", "variable", "sizes"), [(4, None, [4, 4, 2]), (4, "7", [7, 3]), (None, None, [10])]
)
def test_spans_leave_in_batches_and_the_environment_decides(monkeypatch, batch, variable, sizes):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4318")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    if variable:
        monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", variable)
    exporter = Mock()
    monkeypatch.setattr(tracing, "_exporter", lambda _: exporter)
    own = tracing.Tracing(batch)
    for _ in range(10):
        own.record("span", f"00-{'1' * 32}-{'2' * 16}-01", 0, {})
    own.provider.shutdown()
    assert [len(call.args[0]) for call in exporter.export.call_args_list] == sizes
