"""Whether an episode would have ended at a step, had its goal been another."""

import warnings
from typing import NamedTuple

import numpy as np

from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.goal_function import GoalFunction, Pairs

_STEPS_PER_EXCEPTION = 50  # storing a goal as float32 can move it across a threshold, so one step proves nothing
_N_KEPT = 1000


class Outcomes(NamedTuple):
    """
    How some real steps went.

    :param gaps: How far each reward is from what an equal pair earns with the same info. It is 0 at a reached
        goal, and infinite where no goal would change the reward.
    :param ended: Whether the episode terminated
    :param succeeded: What ``info["is_success"]`` said
    :param predicted: What ``compute_terminated`` says
    """

    gaps: np.ndarray
    ended: np.ndarray
    succeeded: np.ndarray
    predicted: np.ndarray

    @property
    def ended_at_goal(self) -> np.ndarray:
        return self.ended & (self.succeeded | (self.gaps == 0))


class _Evidence:
    """What real steps show about how near to its goal an episode ends."""

    def __init__(self) -> None:
        self._n_goal_ends = 0
        self._goal_ends = self._ongoing = np.empty(0)  # their gaps
        #: The gaps of ends that were no known success, and yet nearer to the goal than any step that went on
        self.other_ends = np.empty(0)
        #: The least gap at which episodes go on. It is 0 if they go on after a success.
        self.nearest_ongoing = np.inf
        #: The greatest gap below that at which one has ended at its goal
        self.reach: float | None = None

    def add(self, steps: Outcomes) -> None:
        at_goal = steps.ended_at_goal
        self._n_goal_ends += int(at_goal.sum())
        ongoing = np.where(steps.succeeded, 0, steps.gaps)[~steps.ended]
        self._ongoing = np.sort(np.append(self._ongoing, ongoing))[:_N_KEPT]
        if len(self._ongoing):
            n_exceptions = self._n_goal_ends // _STEPS_PER_EXCEPTION
            self.nearest_ongoing = self._ongoing[min(n_exceptions, len(self._ongoing) - 1)]
        self._goal_ends = np.union1d(self._goal_ends, steps.gaps[at_goal])
        self._goal_ends = self._goal_ends[self._goal_ends < self.nearest_ongoing][-_N_KEPT:]
        self.reach = self._goal_ends[-1] if len(self._goal_ends) else None
        other_ends = np.append(self.other_ends[-_N_KEPT:], steps.gaps[steps.ended & ~at_goal])
        self.other_ends = other_ends[other_ends < self.nearest_ongoing]


class TerminationRule:
    """
    An episode ends where ``compute_terminated`` says so, and as near to its goal as real ones have ended. Real steps
    have the last word, as a wrapper may add ends or remove them.

    :param function: ``compute_terminated``, if there is one
    """

    def __init__(self, function: GoalFunction | None) -> None:
        self.function = function
        #: The gap up to which an episode ends, if it does so where the function does not say it
        self.reach: float | None = None
        self._explicit = function is not None and function.explicit
        self._own, self._earlier = _Evidence(), _Evidence()
        self._n_confirmed = self._n_refuted = self._n_missed = 0  # the function's ends, and goal ends that it missed
        #: Whether the function has been seen to end an episode, for a real or a made-up goal
        self.function_ends = False
        self._is_constant = self._ignores_goals = self._warned = False

    def try_out(self, pairs: Pairs) -> None:
        """Stop using a method that only raises, as the abstract one of a GoalEnv does."""
        try:
            self.predict(pairs)
        except HindsightError:
            if self._explicit:
                raise
            self.function = None

    def check_function(self, pairs: Pairs) -> None:
        """Decide how to call the function. ``pairs`` has some steps three times over, with other goals each time."""
        if self.function is None:
            return
        ends = self.function.check_batching(pairs)
        self.function_ends |= bool(ends.any())
        self._is_constant = not ends.any() and self.function.ignores_its_arguments()
        same_for_all = self.function.reads_info and not np.ptp(ends.reshape(3, -1), axis=0).any()
        self._ignores_goals = same_for_all and not self.function.depends_on_goal(pairs, ends).any()

    def predict(self, pairs: Pairs) -> np.ndarray:
        """What the function says."""
        if self.function is None or self._is_constant:
            return np.zeros(pairs.size, bool)
        return self.function(pairs) != 0

    @property
    def is_known(self) -> bool:
        """Whether it is settled what happens at a reached goal."""
        return self._explicit or self._n_confirmed > 0 or self._own.reach is not None or self._own.nearest_ongoing == 0

    def assume(self, steps: Outcomes) -> None:
        """Go by the steps of an earlier env until this one's own steps tell otherwise."""
        self._earlier.add(steps)
        self._update_reach()

    def learn(self, steps: Outcomes) -> None:
        self._n_confirmed += int((steps.predicted & steps.ended).sum())
        self._n_refuted += int((steps.predicted & ~steps.ended).sum())
        self._n_missed += int((steps.ended_at_goal & ~steps.predicted).sum())
        repeats_info = self._ignores_goals and (steps.predicted & steps.ended_at_goal).any()
        if (repeats_info or _STEPS_PER_EXCEPTION * self._n_refuted > self._n_confirmed) and not self._explicit:
            self.function, self.function_ends = None, False
        self._own.add(steps)
        self._update_reach()
        unexplained, settled = self._own.other_ends, self._warned or self.is_known or self.function_ends
        if len(unexplained) >= 10 and self._own.nearest_ongoing < np.inf and not settled:
            self._warned = True
            warnings.warn(
                f"Episodes seem to end near the goal: {len(unexplained)} ended nearer to it than any step that went "
                "on. They may be crashes, so relabelled transitions keep their real ends. If they are successes, set "
                'info["is_success"] in step(), or pass replay_buffer_kwargs=dict(compute_terminated=...).',
                ShapefixWarning,
                stacklevel=2,
            )

    def _update_reach(self) -> None:
        reach, earlier = self._own.reach, self._earlier.reach
        if earlier is not None and earlier < self._own.nearest_ongoing:
            reach = max(reach or 0, earlier)
        function_suffices = self.function is not None and _STEPS_PER_EXCEPTION * self._n_missed < self._n_confirmed
        self.reach = None if self._explicit or function_suffices else reach

    def contradicts(self, steps: Outcomes) -> bool:
        """Whether some of these steps of an earlier env would end otherwise in this one."""
        ends = steps.predicted & (self.function is not None)
        if self.reach is not None:
            ends |= steps.gaps <= self.reach
        return bool((ends & ~steps.ended).any() or (steps.ended_at_goal & ~ends).any())
