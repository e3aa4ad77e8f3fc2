"""Triton 3.6 builds a C module for each signature of a kernel, and gives them all one name."""

import shutil
import sysconfig
from pathlib import Path

import pytest
from triton.runtime.build import compile_module_from_src

import tilewright.runtime.triton_kernel  # noqa: F401

SOURCE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "one_name", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_one_name(void) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "number", NUMBER);
  return module;
}
"""


@pytest.mark.skipif(
    not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()),
    reason="needs gcc and Python's headers",
)
def test_loading_a_launcher_again_leaves_the_others_as_they_were():
    numbers = [1, 2, 1, 2, 1]
    modules = [compile_module_from_src(SOURCE.replace("NUMBER", str(number)), "one_name") for number in numbers]
    assert [module.number for module in modules] == numbers
