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
