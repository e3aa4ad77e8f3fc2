"""Sets Triton's interpreter up for a process with no GPU."""

import functools
import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest import mock

import tilewright


def load_kernels():
    """Triton reads the variable as kernels are defined. Each test then sets it anew, to pick kernel or reference."""
    package = Path(tilewright.__file__).parent
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        for path in sorted(package.glob("ops/**/*.py")):
            if "\n@triton" in path.read_text(encoding="utf-8"):
                import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))


def drop_wasted_work():
    """The interpreter spends most of its time on four things that change no result."""
    from triton.language import block_type, dtype, tensor
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # It builds a table of all dtypes at each operation.
    lookup, remembered = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: remembered(kind) if type(kind) is dtype else lookup(kind)

    # It checks and wraps the shape of every value anew.
    remember(block_type, lambda element_ty, shape: (element_ty.name, *shape))
    remember(tensor, lambda handle, type: type.name, own="handle")

    # It works out whether each integer operation overflows, for an assertion that only a debug build makes.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # It patches all of triton.language at each call of a device function. Once for a module in each launch is enough.
    launch, patch_and_call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def run(kernel, /, *arguments, **options):
        patched.clear()
        return launch(kernel, *arguments, **options)

    def call(function, /, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *arguments, **options)

    InterpretedFunction.run, InterpretedFunction.__call__ = run, call


def remember(kind, key_of, own=None):
    """Instances with one key start with the same fields, except `own`, which is their first argument."""
    initialize, known = kind.__init__, {}

    def initialize_once(self, *arguments):
        if (fields := known.get(key := key_of(*arguments))) is None:
            initialize(self, *arguments)
            known[key] = vars(self).copy()
        else:
            vars(self).update(fields)
        if own:
            setattr(self, own, arguments[0])

    kind.__init__ = initialize_once
