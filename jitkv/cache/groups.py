"""When a decode step looks for requests that start with the same pages, to read those once.

`attend(prefixes=...)` takes two more launches for each layer, whether or not anything is shared.
"""

import numpy as np
import torch

from ..build import settings, target
from ..ops.attention.prefixes import MAX_REQUESTS

# About the keys that an H100 reads again, from its L2 cache, in the time of those launches.
_LEAST_SAVED_KEYS = 32768
_LEAST_BATCH = 1 + _LEAST_SAVED_KEYS // 1024  # which saves that on a prompt of 1,024 tokens
_DEPTHS = 128 << np.arange(16)


def can_group(device: torch.device) -> bool:
    """Only on SM90 is it known when groups repay their launches."""
    return device.type == "cuda" and target.of_device(device).arch == "sm_90"


def blind_batches(device: torch.device) -> range:
    """The batch sizes that look for groups where the host cannot choose, as in a CUDA graph."""
    given = settings.prefix_min_batch()
    least = _LEAST_BATCH if given is None else max(given, 2)
    return range(least, MAX_REQUESTS + 1) if can_group(device) else range(0)


def saves_enough(
    entries: np.ndarray, row_starts: np.ndarray, lengths: np.ndarray, page_size: int
) -> bool:
    """Whether groups repay their launches. Rows that have one page in common have all before it."""
    depths = _DEPTHS[: np.searchsorted(_DEPTHS, lengths.max(), "right"), None]
    reaches = lengths >= depths
    pages = entries[row_starts + reaches * ((depths - 1) // page_size)]
    pages = np.sort(np.where(reaches, pages, -1))
    repeats = ((pages[:, 1:] == pages[:, :-1]) & (pages[:, 1:] >= 0)).sum(1)
    return bool(repeats @ np.diff(depths[:, 0], prepend=0) >= _LEAST_SAVED_KEYS)
