"""Runs vLLM's CUDA wheel on a CPU: its GPU model runner, with the Triton kernels interpreted."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

_library = torch.library.Library("_C", "FRAGMENT")


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The worker calls one op of vLLM's CPU library, which this wheel lacks."""
        if not hasattr(torch.ops._C, "init_cpu_memory_env"):
            _library.define("init_cpu_memory_env(int[] nodes) -> ()")
            _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """The CPU's platform would ignore the choice. A GPU's asks the back end, as here."""
        options = attn_selector_config._asdict()
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **options):
            raise ValueError(f"{selected_backend.name} declines: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Mends two faults of Triton's interpreter."""
        from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle
        from triton.runtime.jit import JITFunction

        # vLLM reads this list, which only compiled kernels have.
        InterpretedFunction.constexprs = property(lambda self: JITFunction(self.fn).constexprs)
        # It makes an integer of `mask & flag`, and then refuses that as a mask.
        load = InterpreterBuilder.create_masked_load
        InterpreterBuilder.create_masked_load = lambda self, pointers, mask, *others: load(
            self, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *others
        )

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def get_global_graph_pool(cls):
        return None

    @classmethod
    def check_and_update_config(cls, config):
        """Keeps what the CPU's platform turns off, and a GPU's does not."""
        kept = [
            (config.compilation_config, "cudagraph_capture_sizes"),
            (config.scheduler_config, "enable_chunked_prefill"),
            (config.scheduler_config, "max_num_batched_tokens"),
            (config.cache_config, "enable_prefix_caching"),
            (config.cache_config, "block_size"),
            (config.parallel_config, "distributed_executor_backend"),
        ]
        values = [getattr(owner, name) for owner, name in kept]
        super().check_and_update_config(config)
        for (owner, name), value in zip(kept, values, strict=True):
            setattr(owner, name, value)

    @classmethod
    def update_block_size_for_backend(cls, config):
        super(CpuPlatform, cls).update_block_size_for_backend(config)


def capture_graphs(worker):
    """Stands in for CUDA graphs, and returns the list to which replays add their descriptions.

    A replay runs the model on the very tensors, and the very attention metadata, of the capture.
    As on a GPU, only what vLLM has since copied into those tensors can reach it.
    """
    from vllm.config import CUDAGraphMode
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
    from vllm.v1.worker.workspace import init_workspace_manager

    replays = []
    init_workspace_manager(worker.device)

    def replay(description, forward):
        replays.append(description)
        forward(CUDAGraphMode.FULL)

    def capture(manager, make_forward, *_, **__):
        for description in manager._capture_descs[CUDAGraphMode.FULL]:
            forward = make_forward(description)
            forward(CUDAGraphMode.NONE)
            graph = SimpleNamespace(replay=partial(replay, description, forward))
            manager.graphs[description] = graph
        manager._graphs_captured = True

    with mock.patch.object(CudaGraphManager, "capture", capture):
        worker.model_runner.capture_model()
    return replays
