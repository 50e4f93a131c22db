"""Tells whose code a file, module or class is: the user's, torch's, Python's or tracesplit's."""

import enum
import functools
import os
import sys
import sysconfig
from types import CodeType

import torch

_OWN = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class Owner(enum.Enum):
    TRACESPLIT = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    USER = enum.auto()
    """All other code, including libraries such as transformers."""


@functools.cache
def owner_of(filename: str) -> Owner:
    if filename.startswith((_OWN, "<tracesplit")):
        return Owner.TRACESPLIT
    if filename.startswith(_TORCH):
        return Owner.TORCH
    is_package = "site-packages" in filename or "dist-packages" in filename
    if filename.startswith("<frozen") or (filename.startswith(_STANDARD) and not is_package):
        return Owner.PYTHON
    return Owner.USER


def is_installed(module: object) -> bool:
    """Returns whether the module is a library, and not the user's own script or package."""
    names = getattr(module, "__dict__", {})
    filename = names.get("__file__") or ("" if names.get("__spec__") is None else "<frozen")
    package = str(names.get("__name__")).rpartition(".")[0]
    if not filename and package in sys.modules:  # An extension's submodules have no file.
        return is_installed(sys.modules[package])
    return "-packages" in filename or owner_of(filename) is not Owner.USER


def is_user_code(code: CodeType) -> bool:
    return owner_of(code.co_filename) is Owner.USER


def is_user_class(kind: type) -> bool:
    """Returns whether the class belongs to `Owner.USER`.

    The classes that tracesplit makes for compiled callables declare `_traced_fields`, and do not
    count, whichever module they name.
    """
    if "_traced_fields" in vars(kind):
        return False
    name = kind.__module__ if isinstance(kind.__module__, str) else ""
    filename = getattr(sys.modules.get(name), "__file__", None)
    if filename is None:
        package = name.partition(".")[0]
        return package not in (*sys.stdlib_module_names, "torch", "pybind11_builtins")
    return owner_of(filename) is Owner.USER
