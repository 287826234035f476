"""Notice, in a few microseconds, that something a kernel was built from has changed."""

from collections.abc import Callable, Sized
from operator import attrgetter, getitem, is_
from typing import Any

import torch as th

_address: Callable[[Any], int] = th.Tensor.data_ptr
_training_flags = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


class Fingerprint:
    """Remembers what it is shown. Weights that change in place do not count, as views of them stay valid."""

    def __init__(self) -> None:
        # Each group is the arguments of a builtin and then its results, so that `holds` runs no Python loop.
        self._empty: tuple[list, ...] = [], []
        self._sizes: tuple[list, ...] = [], []
        self._equal_items: tuple[list, ...] = [], [], []
        self._same_items: tuple[list, ...] = [], [], []
        self._methods: tuple[list, ...] = [], [], []
        self._addresses: tuple[list, ...] = [], []
        self._flags: tuple[list, ...] = [], []
        self._seen: set[tuple[int, ...]] = set()

    def _add(self, group: tuple[list, ...], owner: object, *rest: object) -> None:
        if (entry := (id(group), id(owner), *map(hash, rest[:-1]))) not in self._seen:
            self._seen.add(entry)
            for column, value in zip(group, (owner, *rest), strict=True):
                column.append(value)

    def watch_size(self, container: Sized) -> None:
        self._add(self._sizes if len(container) else self._empty, container, len(container))

    def watch_item(self, container: Any, key: object) -> None:
        item = container[key]
        # An equal copy of one of these would go on to change, unwatched.
        mutable = isinstance(item, dict | list | th.Tensor)
        self._add(self._same_items if mutable else self._equal_items, container, key, item)

    def watch_method(self, cls: type, name: str) -> None:
        self._add(self._methods, cls, name, getattr(cls, name))

    def watch_memory(self, table: dict, name: str) -> None:
        """Watch the tensor ``table[name]``, and where it keeps its values."""
        self.watch_item(table, name)
        self._add(self._addresses, table[name], table[name].data_ptr())

    def watch_training_flags(self, parameter: th.Tensor) -> None:
        self._add(self._flags, parameter, _training_flags(parameter))
        for hooks in _training_flags(parameter)[1:]:
            if hooks is not None:
                self.watch_size(hooks)

    def holds(self) -> bool:
        """Whether all that is watched is as it was."""
        containers, sizes = self._sizes
        owners, keys, items = self._equal_items
        tables, slots, objects = self._same_items
        classes, names, methods = self._methods
        tensors, addresses = self._addresses
        parameters, flags = self._flags
        try:
            return (
                not any(self._empty[0])
                and [*map(len, containers)] == sizes
                and [*map(getitem, owners, keys)] == items
                and all(map(is_, map(getitem, tables, slots), objects))
                and [*map(getattr, classes, names)] == methods
                and [*map(_address, tensors)] == addresses
                and (not flags or [*map(_training_flags, parameters)] == flags)
            )
        except Exception:  # Something is gone, or its replacement cannot even be compared with it.
            return False
