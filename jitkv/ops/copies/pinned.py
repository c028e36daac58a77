"""Host pools that a GPU can reach."""

import contextlib
import math
import mmap
import operator
import os
import weakref
from collections.abc import Sequence

import torch

_PORTABLE_AND_MAPPED = 3  # The same flags on CUDA and HIP.

# Memory that no tensor uses any more, and that is still page-locked.
_unused: list[tuple[mmap.mmap, int]] = []


def pinned_empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """An uninitialised page-locked host tensor, of the size asked for.

    `torch.empty(..., pin_memory=True)` rounds up to a power of two and keeps the memory after the
    tensor is gone. This returns it to the system, once the GPUs have finished their queued work.
    Without a GPU it is an ordinary tensor.
    """
    shape = _shape(size)
    dtype = dtype or torch.get_default_dtype()
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"pinned_empty: dtype: expected a torch.dtype, got {dtype!r}")
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0 or not torch.cuda.is_available():
        return torch.empty(shape, dtype=dtype, device="cpu")
    torch.cuda.init()
    _release_unused()
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Huge pages are faster, where the system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    view = memoryview(memory)
    pool = torch.frombuffer(view, dtype=torch.uint8)  # Its storage keeps `view` alive.
    status = int(
        torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), nbytes, _PORTABLE_AND_MAPPED)
    )
    if status:
        _clear_last_error()
        raise MemoryError(f"pinned_empty: could not page-lock {nbytes} bytes (GPU error {status})")
    weakref.finalize(view, _retire, memory, pool.data_ptr(), os.getpid()).atexit = False
    return pool.view(dtype).view(shape)


def _shape(size: tuple) -> tuple[int, ...]:
    sizes = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    with contextlib.suppress(TypeError):
        shape = tuple(map(operator.index, sizes))
        if min(shape, default=0) >= 0:
            return shape
    raise ValueError(f"pinned_empty: size: expected integers of at least 0, got {sizes!r}")


def _clear_last_error() -> None:
    """The runtime would otherwise blame the failure on the caller's next kernel."""
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device="cuda").add_(1)


def _retire(memory: mmap.mmap, address: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child may not call the GPU's runtime.
        _unused.append((memory, address))
        _release_unused()


def _release_unused() -> None:
    # Waiting would break a graph capture, so then the memory stays until the next call.
    while _unused and not torch.cuda.is_current_stream_capturing():
        memory, address = _unused.pop()
        try:
            _wait_for_gpus()
        except BaseException as error:  # A GPU may still use it, so it must stay mapped.
            _unused.append((memory, address))
            if isinstance(error, RuntimeError):  # as while another stream is captured
                return
            raise
        torch.cuda.cudart().cudaHostUnregister(address)
        del memory  # Unmaps it.


def _wait_for_gpus() -> None:
    for device in range(torch.cuda.device_count()):
        if torch._C._cuda_hasPrimaryContext(device):  # type: ignore[attr-defined]
            torch.cuda.synchronize(device)
