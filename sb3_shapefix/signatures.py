"""Showing upstream's signatures without repeating them."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])


def like(original: _Function) -> Callable[[Callable[..., object]], _Function]:
    """Give a ``(*args, **kwargs)`` function the signature and docstring of ``original``, for type checkers too."""

    def decorate(function: Callable[..., object]) -> _Function:
        function.__doc__, vars(function)["__signature__"] = original.__doc__, inspect.signature(original)
        return cast(_Function, function)

    return decorate


def show_signatures(cls: type[Any], upstream: type, *names: str) -> None:
    """Make ``help(cls)`` show the documentation of ``upstream``, and its arguments where a mixin's differ."""

    def pass_on(name: str) -> Callable[..., object]:
        return wraps(getattr(cls, name))(lambda self, *args, **kwargs: getattr(super(cls, self), name)(*args, **kwargs))

    def arguments(owner: type, name: str) -> list[tuple[str, object]]:
        return [(each.name, each.default) for each in inspect.signature(getattr(owner, name)).parameters.values()]

    cls.__doc__ = f"{cls.__doc__}\n{upstream.__doc__}"
    for name in names:
        if name not in vars(cls) and hasattr(upstream, name) and arguments(cls, name) != arguments(upstream, name):
            setattr(cls, name, like(getattr(upstream, name))(pass_on(name)))
