"""Tell whether an object still behaves as its library wrote it, or override a method for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules import module as torch_module

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.", "sb3_shapefix.")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_library_function(function: object) -> bool:
    # A patch made with `functools.wraps` has the library's `__module__`, but its own globals.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(_LIBRARIES) and function.__module__.startswith(_LIBRARIES)


def uses_default_methods(instance: object, base: type, *methods: str) -> bool:
    """Whether ``instance`` is a ``base`` whose ``methods`` are not overridden, nor patched on it or on its class."""
    if not isinstance(instance, base):
        return False
    for name in methods:
        default = getattr(base, name)
        if name in vars(instance) or getattr(type(instance), name) is not default or not is_library_function(default):
            return False
    return True


def runs_library_code(instance: object, *methods: str) -> bool:
    """Whether ``methods`` are a library's own in every class that ``super()`` could lead to, and not patched."""
    owners = [vars(owner) for owner in (instance, *type(instance).__mro__)]
    found = [owner[name] for owner in owners for name in methods if name in owner]
    return all(is_library_function(getattr(function, "__func__", function)) for function in found)


def global_hook_tables() -> list[dict]:
    return [getattr(torch_module, f"_global{name}") for name in HOOK_TABLES]


def hook_tables(policy: nn.Module) -> list[dict]:
    """Every table in which a hook on ``policy``'s modules can be registered, the global ones included."""
    return global_hook_tables() + [getattr(module, name) for module in policy.modules() for name in HOOK_TABLES]


@contextmanager
def overriding(owner: object, name: str, method: Callable) -> Iterator[None]:
    """Give ``owner`` another method within this block."""
    attributes = vars(owner)
    own = {name: attributes[name]} if name in attributes else {}  # such as the `step` of a learning rate scheduler
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)
