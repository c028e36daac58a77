"""Stands in for a package that SGLang imports, and that these tests never call."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Uncallable(type):
    def __getattr__(cls, name):
        return _missing(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not installed")


def _missing(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Uncallable(f"{owner}.{name}", (), {})


class _Submodules:
    def __init__(self, package):
        self.prefix = f"{package}."

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(self.prefix) else None

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__path__ = []
        module.__getattr__ = lambda name: _missing(module.__name__, name)


def stand_in(package):
    finder = _Submodules(package)
    finder.exec_module(sys.modules[package])
    sys.meta_path.insert(0, finder)
