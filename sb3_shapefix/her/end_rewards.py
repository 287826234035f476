"""What ``step`` pays at the end of an episode beyond ``compute_reward``: a penalty for a crash, or a bonus."""

import numpy as np

from sb3_shapefix.her.reward_checks import differ, unexplained

_N_KEPT = 64
_N_CONVINCING = 3


class EndRewards:
    """The newest ends of one kind. ``step`` may add to ``compute_reward``, or pay a fixed reward instead."""

    def __init__(self) -> None:
        self._paid = self._computed = np.empty(0)
        #: What ``step`` typically adds. None before the first end.
        self.extra: float | None = None
        #: What it pays at every end, if that is the same wherever the goal lies
        self.fixed: float | None = None
        #: Whether :meth:`rewards` gives what each of these ends was paid, and whether that cannot be chance
        self.is_exact = self.is_certain = False

    def add(self, paid: np.ndarray, computed: np.ndarray) -> None:
        if not len(paid):
            return
        self._paid = paid = np.append(self._paid, paid)[-_N_KEPT:]
        self._computed = computed = np.append(self._computed, computed)[-_N_KEPT:]
        self.extra, self.fixed = float(np.median(unexplained(computed, paid))), None
        if not self._explains(self) and not np.ptp(paid):
            self.fixed = paid.item(0)
        self.is_exact = self._explains(self)
        self.is_certain = self.is_exact and len(paid) >= _N_CONVINCING

    def rewards(self, computed: np.ndarray) -> np.ndarray:
        """What such ends earn where ``compute_reward`` gives ``computed``."""
        return computed + (self.extra or 0) if self.fixed is None else np.full_like(computed, self.fixed)

    def _explains(self, ends: "EndRewards") -> bool:
        return not differ(self.rewards(ends._computed), ends._paid).any()

    def contradicts(self, earlier: "EndRewards") -> bool:
        """Whether this env would pay otherwise for the ends of an earlier one."""
        return self.is_certain and earlier.is_certain and not self._explains(earlier)

    def or_else(self, earlier: "EndRewards") -> "EndRewards":
        """The ends of an earlier env speak for this one while its own are too few."""
        return earlier if earlier.is_exact and len(self._paid) < min(_N_CONVINCING, len(earlier._paid)) else self
