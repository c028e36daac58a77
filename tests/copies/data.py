import torch


def noise(*shape, dtype=torch.bfloat16):
    """Random bytes, NaNs among them."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.randint(256, (size,), dtype=torch.uint8).view(dtype).view(shape)


def same_bytes(left, right):
    left, right = (side.cpu().contiguous().view(torch.uint8) for side in (left, right))
    return torch.equal(left, right)
