import contextlib
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

import jitkv
from jitkv.build import dispatcher, target
from jitkv.ops.registry import choosing_targets
from tests import simulator

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SIMULATED = ("gfx942", "gfx950")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclass(frozen=True)
class Backend:
    name: str  # "cpu", "cuda" (the GPU present, of either vendor) or a simulated chip

    @property
    def device(self):
        return torch.device("cuda" if self.name == "cuda" else "cpu")

    @property
    def is_simulated(self):
        return self.name in SIMULATED

    @contextlib.contextmanager
    def faulting(self, match):
        """The block passes a bad index: the CPU raises at once, a GPU at the next check."""
        if self.name == "cpu":
            with pytest.raises(IndexError, match=match):
                yield
        else:
            yield
            with pytest.raises(IndexError, match=match):
                jitkv.check()

    def sharing_binaries(self):
        """The run-time form of the kernels, for tests of many shapes. Only a real GPU needs it."""
        if self.name != "cuda":
            return contextlib.nullcontext()
        return choosing_targets(lambda device: (target.of_device(device), False))


@contextlib.contextmanager
def using(name):
    backend = Backend(name)
    if backend.is_simulated and (reason := simulator.missing()):
        pytest.skip(reason)
    with simulator.simulating(name) if backend.is_simulated else contextlib.nullcontext():
        yield backend


def _backend_fixture(*names):
    @pytest.fixture(params=[*names, pytest.param("cuda", marks=needs_gpu)])
    def fixture(request):
        with using(request.param) as backend:
            yield backend

    return fixture


backend = _backend_fixture("cpu", *SIMULATED)
# For indexing and the like, where the two AMD chips run the same code.
addressing_backend = _backend_fixture("cpu", "gfx942")
real_backend = _backend_fixture("cpu")


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Backend("cuda")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames or needs_gpu.mark in item.own_markers:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def no_fault_is_left():
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    assert dispatcher.take_fault() is None


@pytest.fixture
def debug_mode(monkeypatch):
    monkeypatch.setenv("JITKV_DEBUG", "1")
    dispatcher.forget_plans()
