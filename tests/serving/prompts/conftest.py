from functools import cache

import pytest

from tests.serving.prompts.renderers import Renderer


@pytest.fixture(scope="package")
def renderer(tmp_path_factory):
    return cache(lambda kind, *flags: Renderer(kind, tmp_path_factory.mktemp(kind), *flags))
