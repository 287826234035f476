"""Showing upstream's signatures without repeating them."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def like(original: _Function) -> Callable[[Callable[..., Any]], _Function]:
    """Give a ``(*args, **kwargs)`` function the signature and docstring of ``original``, for type checkers too."""

    def decorate(function: Callable[..., Any]) -> _Function:
        # The name and module stay, so that the function can be pickled.
        return cast(_Function, update_wrapper(function, original, assigned=("__doc__",), updated=()))

    return decorate


def show_signatures(cls: type, upstream: type, *names: str) -> None:
    """Make ``help(cls)`` show the documentation of ``upstream``, and its arguments for the methods ``names``."""

    def forward(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: method(*args, **kwargs)

    cls.__doc__ = f"{cls.__doc__}\n{upstream.__doc__}"
    for name in names:
        setattr(cls, name, update_wrapper(forward(getattr(cls, name)), getattr(upstream, name), updated=()))
