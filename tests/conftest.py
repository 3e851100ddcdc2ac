import pytest


def pytest_addoption(parser):
    parser.addoption("--whole-grid", action="store_true", help="run every case of the GPU grids, not a sample")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
