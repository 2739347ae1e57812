import os
from tempfile import TemporaryDirectory

import pytest

from serving.embedded.environment import keep_vllm_local
from serving.garbage import pause_while_importing

pause_while_importing()
keep_vllm_local()  # the engines that tests start themselves, as those of `headwatch` are

# Servers keep their stores and take their thresholds here, and not in the user's own folders.
HOME = TemporaryDirectory(prefix="headwatch-tests-")
os.environ["XDG_STATE_HOME"] = HOME.name

# The files and folders that take minutes. Started first, and the longest first, they leave short
# ones for the processes to end together on. Files that share a server run in this order too.
LONGEST = ["test_attention", "test_sessions", "test_turns", "test_faults", "test_inspector"]
LONGEST += ["test_enforce", "test_clients", "test_scan", "test_redact"]
LONGEST += ["test_launch", "test_exactness", "test_api", "test_record"]
LONGEST += ["test_calibrate", "test_service", "test_parallel", "test_models", "test_lsh"]
LONGEST += ["test_untrusted", "test_capture"]


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        # One process runs a whole file, or a whole package whose files share a server.
        shares = item.path.with_name("__init__.py").exists()
        item.add_marker(
            pytest.mark.xdist_group(item.path.parent.name if shares else item.path.stem)
        )


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
