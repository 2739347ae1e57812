"""Outputs that skip their reader."""

from types import SimpleNamespace

import pytest
from vllm.sampling_params import RequestOutputKind

from serving.engine.frontend.collector import Collector, taking_outputs

TOKEN, LAST = SimpleNamespace(finished=False), SimpleNamespace(finished=True)


def collector_for(take):
    with taking_outputs(take):
        return Collector(RequestOutputKind.DELTA, "id")


def test_only_the_last_output_waits_for_the_reader():
    collector = collector_for((taken := []).append)
    for output in (TOKEN, TOKEN, LAST):
        collector.put(output)
    assert (taken, collector.get_nowait()) == ([TOKEN, TOKEN], LAST)


def test_an_error_goes_to_the_reader_and_no_token_follows_it():
    def take(output):
        taken.append(output)
        raise KeyError("of one sequence")

    taken, collector = [], collector_for(take)
    collector.put(TOKEN)
    collector.put(TOKEN)
    assert taken == [TOKEN]
    with pytest.raises(KeyError, match="of one sequence"):
        collector.get_nowait()


def test_another_request_is_collected_as_in_vllm():
    collector_for(pytest.fail)
    (collector := Collector(RequestOutputKind.DELTA, "id")).put(TOKEN)
    assert collector.get_nowait() is TOKEN
