"""A hash of values and of users' code, the same in every process.

`joblib.hash` identifies a function by its name, so it would serve a stale result
after a loss is edited in a notebook. cloudpickle does the same for a function in the
user's own module, and its output for a notebook's class differs between processes.
"""

import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._utils.version import __version__

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))


def compute_fingerprint(value: Any, follow_globals: bool = True) -> str:
    """Return a hex digest. An object that cannot be inspected gets a random one."""
    return hash_bytes(__version__.encode(), _hash_graph(value, follow_globals)).hex()


class _Frame(NamedTuple):
    """An object whose parts are being hashed."""

    value: Any
    pending_parts: Iterator[Any]
    part_digests: list[bytes]


def _hash_graph(root: Any, follow_globals: bool) -> bytes:
    """Hash each reachable object once, in a depth-first traversal without recursion."""
    # Holding each object prevents the reuse of its id.
    visited: dict[int, tuple[Any, bytes]] = {}
    stack = [_Frame(None, iter([root]), [])]
    while True:
        frame = stack[-1]
        for part in frame.pending_parts:
            if id(part) in visited:
                frame.part_digests.append(visited[id(part)][1])
            elif (digest := _hash_leaf(part)) is not None:
                visited[id(part)] = (part, digest)
                frame.part_digests.append(digest)
            else:
                # Until its digest is known, a cyclic reference is identified by depth.
                visited[id(part)] = (part, hash_bytes(b"cycle %d" % len(stack)))
                stack.append(_Frame(part, iter(_list_parts(part, follow_globals)), []))
                break
        else:
            value, _, digests = stack.pop()
            if not stack:
                return digests[0]
            if isinstance(value, set | frozenset):
                digests.sort()
            digest = hash_bytes(f"{type(value).__name__}(".encode(), *digests)
            visited[id(value)] = (value, digest)
            stack[-1].part_digests.append(digest)


def _list_parts(value: Any, follow_globals: bool) -> Any:
    if type(value) in (list, tuple) or isinstance(value, set | frozenset):
        return value
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, ModuleType | BuiltinFunctionType):
        return [value.__name__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _list_function_parts(value, follow_globals)
    if isinstance(value, type):
        return _list_class_parts(value, follow_globals)
    if hasattr(value, "cache_info"):
        return [value.__wrapped__]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return [os.urandom(16)]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _list_function_parts(function: FunctionType, follow_globals: bool) -> list[Any]:
    # A cell is empty while its variable is unassigned.
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    if _is_installed(function.__module__):
        return [function.__module__, function.__qualname__, cells]
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__]
    if not follow_globals:
        return parts
    names = sorted(set(_iter_global_names(function.__code__)))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    return [*parts, cells, used, list(_iter_user_members(used, names, set()))]


def _list_class_parts(cls: type, follow_globals: bool) -> list[Any]:
    if _is_installed(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    code = (FunctionType, property, staticmethod, classmethod)
    members = {
        name: member
        for name, member in sorted(vars(cls).items())
        if isinstance(member, code)
        or (follow_globals and not name.startswith(("__", "_abc", "set_")))
    }
    return [cls.__name__, cls.__bases__, members]


def _hash_leaf(value: Any) -> bytes | None:
    """Return the digest of a scalar, tensor or array, or None for any other object."""
    if type(value) in _SCALAR_TYPES or isinstance(value, np.generic | np.dtype | torch.dtype):
        return hash_bytes(repr(value).encode())
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        header = f"{value.dtype}{tuple(value.shape)}{value.requires_grad}".encode()
        # A strided view, such as a column, cannot be reinterpreted as bytes.
        values = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return hash_bytes(header, values.reshape(-1).view(torch.uint8).numpy().data)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcU":
        return hash_bytes(f"{value.dtype}{value.shape}".encode(), np.ascontiguousarray(value).data)
    return None


def hash_bytes(*buffers: bytes | bytearray | memoryview) -> bytes:
    digest = hashlib.sha256()
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def _iter_user_members(values: list[Any], names: list[str], seen: set[str]) -> Iterator[Any]:
    """Yield what a call such as `project.helpers.penalty(...)` reaches in the user's modules."""
    for module in values:
        is_user_module = isinstance(module, ModuleType) and not _is_installed(module.__name__)
        if is_user_module and module.__name__ not in seen:
            seen.add(module.__name__)
            members = [vars(module).get(name) for name in names]
            yield from members
            yield from _iter_user_members(members, names, seen)


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)


@cache
def _is_installed(module_name: str | None) -> bool:
    """Return whether a module belongs to a library, as opposed to the user."""
    package = (module_name or "__main__").partition(".")[0]
    if package == "sklt" or package in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    roots = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
    return package != "__main__" and path.startswith(roots)
