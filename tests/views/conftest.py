import gc
import warnings

import pytest


@pytest.fixture(scope="module", autouse=True)
def without_earlier_garbage():
    """Any warning fails these tests, and so would a socket or file that another test left to the collector."""
    with warnings.catch_warnings(action="ignore"):
        gc.collect()
