import contextlib
from dataclasses import dataclass
from unittest import mock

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

# --simulate does not stand in for the GPU of a test with this mark.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_addoption(parser):
    group = parser.getgroup("simulator")
    group.addoption(
        "--simulate",
        choices=simulator.ARCHS,
        help="run only the GPU's tests, on this simulated chip",
    )
    group.addoption("--processors", type=int, default=6, help="of a simulated chip")
    group.addoption("--schedule", type=int, default=0, help="seeds the order of simulated warps")


@dataclass(frozen=True)
class Backend:
    name: str  # "cpu", "cuda" (the GPU present, of either vendor) or a simulated chip
    is_specialised: bool = False  # whether a simulated chip gets the kernels that a real one does

    @property
    def device(self):
        return torch.device("cuda" if self.name == "cuda" else "cpu")

    @property
    def is_simulated(self):
        return self.name in simulator.ARCHS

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
        """The run-time form of the kernels, for tests of many shapes."""
        if self.is_specialised:
            return choosing_targets(lambda device: (simulator.target(self.name), False))
        if self.name != "cuda":
            return contextlib.nullcontext()
        return choosing_targets(lambda device: (target.of_device(device), False))


@contextlib.contextmanager
def using(name, config):
    """With --simulate, a simulated chip stands in for "cuda"."""
    stand_in = config.option.simulate if name == "cuda" else None
    backend = Backend(stand_in or name, is_specialised=bool(stand_in))
    with contextlib.ExitStack() as stack:
        if backend.is_simulated:
            if reason := simulator.missing():
                pytest.skip(reason)
            chip = {"processors": config.option.processors, "seed": config.option.schedule}
            stack.enter_context(simulator.simulating(backend.name, backend.is_specialised, **chip))
        elif name == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if stand_in:
            real_only = ("_lazy_init", "Stream", "Event", "CUDAGraph")
            stack.enter_context(mock.patch.multiple(torch.cuda, **dict.fromkeys(real_only, _skip)))
        yield backend


def _skip(*args, **kwargs):
    pytest.skip("needs a real GPU")


def _backend_fixture(*names, gpu_mark=pytest.mark.gpu):
    @pytest.fixture(params=[*names, pytest.param("cuda", marks=gpu_mark)])
    def fixture(request):
        with using(request.param, request.config) as backend:
            yield backend

    return fixture


backend = _backend_fixture("cpu", *simulator.AMD_ARCHS)
# For indexing and the like, where the two AMD chips run the same code.
addressing_backend = _backend_fixture("cpu", "gfx942")
real_backend = _backend_fixture("cpu", gpu_mark=needs_gpu)


@pytest.fixture
def gpu(request):
    with using("cuda", request.config) as backend:
        yield backend


@pytest.fixture
def sm_90(request):
    """The simulated SM90, with or without a GPU."""
    with using("sm_90", request.config) as backend:
        yield backend


@pytest.fixture
def gfx942(request):
    with using("gfx942", request.config) as backend:
        yield backend


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.fixturenames or needs_gpu.mark in item.iter_markers():
            item.add_marker("gpu")
    if config.option.simulate:
        others = [item for item in items if not item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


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
