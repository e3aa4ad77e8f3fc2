"""Sets Triton's interpreter up for a process with no GPU."""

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
    """The interpreter spends about half its time on two things that change no result."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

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
