"""Tell whether an object still behaves as its library wrote it, and notice when a policy stops doing so."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.", "sb3_shapefix.")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def uses_default_methods(instance: Any, stock: type, *methods: str) -> bool:
    """Whether ``instance`` is a ``stock`` whose ``methods`` are not overridden, nor patched on it or on its class."""
    if not isinstance(instance, stock):
        return False
    for name in methods:
        function = getattr(type(instance), name)
        if name in vars(instance) or function is not getattr(stock, name):
            return False
        if not function.__module__.startswith(_LIBRARIES):
            return False
    return True


def hook_tables(policy: nn.Module) -> list[dict]:
    """Every table in which a hook on ``policy``'s modules can be registered, the global ones included."""
    tables = [getattr(torch_module, f"_global{name}") for name in _HOOKS]
    return tables + [getattr(module, name) for module in policy.modules() for name in _HOOKS]


class PolicyFingerprint:
    """
    Notices, in a few microseconds, a new hook, a patched method, or a swapped layer or parameter.

    Weights that change in place do not count: views of them stay valid.
    """

    def __init__(self, policy: nn.Module) -> None:
        modules = list(policy.modules())
        self._policy = policy
        self._distribution = getattr(policy, "action_dist", None)
        self._tables = [table for table in hook_tables(policy) if not table]
        self._attributes = [vars(part) for part in (*modules, self._distribution) if part is not None]
        self._sizes = list(map(len, self._attributes))
        self._children = [module._modules for module in modules if module._modules]
        self._known_children = [children.copy() for children in self._children]
        self._slots: list[tuple[dict, str]] = [
            (module._parameters, name)
            for module in modules
            for name, parameter in module._parameters.items()
            if parameter is not None and not nn.parameter.is_lazy(parameter)
        ]
        self._addresses = [table[name].data_ptr() for table, name in self._slots]

    def holds(self, policy: nn.Module) -> bool:
        """Whether ``policy`` is the watched one, as it was."""
        try:
            return (
                policy is self._policy
                and getattr(policy, "action_dist", None) is self._distribution
                and not any(self._tables)
                and list(map(len, self._attributes)) == self._sizes
                and self._children == self._known_children
                and [table[name].data_ptr() for table, name in self._slots] == self._addresses
            )
        except (KeyError, AttributeError):  # A parameter was deleted, or set to None.
            return False
