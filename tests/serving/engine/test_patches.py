"""A vLLM that lacks something which Headwatch replaces is refused, by name."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pipelines.errors import UserError
from serving.engine import patches


class Renderer:
    """It has only the first of the methods that are wrapped."""

    def render_chat(self):
        return "rendered"


def test_a_missing_target_is_named_and_not_created():
    with pytest.raises(UserError, match=r"vLLM \S+ has no Renderer\.render_responses, which"):
        patches.follow_rendering(renderer := Renderer(), Mock())
    assert not hasattr(renderer, "render_responses")


def test_a_missing_cpu_kernel_is_named():
    def renamed():
        pass

    with pytest.raises(UserError, match=r"has no vllm\._cpu_ops\.renamed_cpu"):
        patches.replace_cpu_kernels([renamed], print)


def test_a_wrapper_gets_the_original_first():
    runner = SimpleNamespace(prepare_attn=lambda batch: [batch])
    patches.follow_batches(runner, lambda prepare, batch: [*prepare(batch), "more"])
    assert runner.prepare_attn("batch") == ["batch", "more"]
