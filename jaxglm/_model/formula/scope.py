"""What a formula takes from the caller's variables, held so that later changes do not reach it."""

import copy
import dis
import importlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class _Module:
    """A module, by name, so that a model can be pickled."""

    def __init__(self, module: types.ModuleType) -> None:
        self._name = module.__name__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


class _Function:
    """One of the caller's functions, with its own copy of the variables that it reads."""

    def __init__(
        self, function: types.FunctionType, numbers: Mapping[str, Any] = frozendict()
    ) -> None:
        self._original, self._copy = function, _copied(function, function.__globals__, {})
        self._copy.__globals__.update(numbers)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._copy(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A function is pickled by name, and so would read its numbers afresh."""
        numbers = {name: x for name, x in self._copy.__globals__.items() if _is_numeric(x)}
        return _Function, (self._original, numbers)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | np.number | np.ndarray)


def kept(value: Any) -> Any:
    """What a model holds of a value from the caller's scope."""
    if isinstance(value, types.ModuleType):
        return _Module(value)
    if isinstance(value, types.FunctionType) and not vars(value):
        return _Function(value)
    return _copied(value, {}, {})


def _copied(value: Any, home: dict[str, Any], memo: dict[int, Any]) -> Any:
    """A deep copy, also of what a function reads, if it is defined among the globals `home`."""
    if isinstance(value, types.FunctionType) and value.__globals__ is home:
        return memo.get(id(value)) or _rebuilt(value, memo)
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # a module, an open file or the like, which is no value
        return value


def _rebuilt(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    home, cells = function.__globals__, function.__closure__ or ()
    variables = {name: value for name, value in dict.items(home) if name.startswith("__")}
    closure = tuple(types.CellType() for _ in cells)
    new = memo[id(function)] = types.FunctionType(function.__code__, variables, closure=closure)
    for name in home.keys() & set(_global_names(function.__code__)):
        variables[name] = _copied(home[name], home, memo)
    for cell, original in zip(closure, cells, strict=True):
        if original != types.CellType():  # which has no value yet
            cell.cell_contents = _copied(original.cell_contents, home, memo)
    new.__defaults__ = _copied(function.__defaults__, home, memo)
    new.__kwdefaults__ = _copied(function.__kwdefaults__, home, memo)
    return new


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
