import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_with_its_own_cache(tmp_path_factory, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "checkup-cache"))
