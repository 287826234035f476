"""What a callback expects to find on a policy, made only if it looks."""

from collections.abc import Callable

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.distributions import Distribution

# These methods replace the distribution, so it need not be brought up to date for them.
_SETTERS = ("proba_distribution", "actions_from_params", "log_prob_from_params")


def is_users(callback: BaseCallback) -> bool:
    """Without a callback, ``learn`` passes an empty one, which reads nothing and changes nothing."""
    return type(callback) is not ConvertCallback or callback.callback is not None


class DeferredDistribution:
    """The kernel builds no torch distribution. This brings a policy's up to date as soon as anyone looks at it."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution, own_class = distribution, distribution.__class__

        def look_up(distribution: Distribution, name: str) -> object:
            if name == "__class__":
                return own_class
            distribution.__class__ = own_class
            if name not in _SETTERS:
                self._refresh()
            return getattr(distribution, name)

        self._deferring_class = type(own_class.__name__, (own_class,), {"__getattribute__": look_up})

    def defer(self, refresh: Callable[[], object]) -> None:
        """:param refresh: Sets it from the last step's arrays, and runs no layer, as those may have changed since"""
        self._refresh = refresh
        self._distribution.__class__ = self._deferring_class
