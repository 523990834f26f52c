"""SGLang imports its CUDA kernels even on a CPU. These import, and fail if they are called."""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


class _Absent:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent()

    def __call__(self, *_, **__):
        raise NotImplementedError("sgl_kernel is not installed")


class _Submodules:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.startswith("sgl_kernel.") else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _Absent().__getattr__


__getattr__ = _Absent().__getattr__
sys.meta_path.append(_Submodules())
