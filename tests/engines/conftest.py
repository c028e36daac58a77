"""Real engines on the CPU. ci/engines.sh installs them and runs these tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.models import LATENT, SMALL_MODEL, WINDOWED, save_tiny

RIG = str(Path(__file__).parent / "vllm_rig")

# The engines read these when they are imported, here and in the processes that they start.
sys.path.append(RIG)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), RIG]))
os.environ.update(
    # Loopback only, and no usage statistics. Without an address, each engine looks for its own.
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    CUDA_VISIBLE_DEVICES="",  # unset, vLLM would turn Triton off for want of a driver
    TRITON_INTERPRET="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)


@pytest.fixture(scope="session")
def small_model():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    """With sinks."""
    return save_tiny(tmp_path_factory.mktemp("model"), "granite_swa", **WINDOWED)


@pytest.fixture(scope="session")
def latent(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "deepseek_v3", **LATENT)


@pytest.fixture(scope="session")
def prebuilt(tmp_path_factory, small_model):
    """Runs `jitkv warm`. Gives the variables under which nothing else can be built."""
    kernels = str(tmp_path_factory.mktemp("kernels"))

    def warm(*options):
        command = [sys.executable, "-m", "jitkv", "warm", small_model, "--target=cpu"]
        environment = os.environ | {"JITKV_CACHE_DIR": kernels}
        subprocess.run([*command, "--dtype=float32", *options], env=environment, check=True)
        return {"JITKV_CACHE_DIR": kernels, "JITKV_DISABLE_JIT": "1"}

    return warm
