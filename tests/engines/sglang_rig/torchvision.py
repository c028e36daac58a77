"""PyPI's torchvision does not load beside a CPU build of torch."""

import importlib

from absent import stand_in

stand_in(__name__)
# What transformers and SGLang ask while they are imported.
__version__ = "0.29"
_geometry = importlib.import_module("torchvision.transforms.v2.functional._geometry")
_geometry._do_native_uint8_resize_on_cpu = lambda mode: False
