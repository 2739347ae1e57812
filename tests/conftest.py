import os

import pytest
import torch

# The engines that tests start themselves must stay on this machine, as those of `headwatch` do.
os.environ.update(
    VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
)

# These take minutes each. Started first, they leave the processes short files to end together on.
LONGEST = ["faults", "launch", "attention", "calibrate", "service", "exactness", "parallel"]
LONGEST += ["record", "enforce", "inspector", "api", "models", "lsh", "lsh_models"]
LONGEST += ["untrusted", "capture"]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
