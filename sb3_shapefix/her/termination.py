"""Whether an episode would have ended at a step, had its goal been another."""

import warnings

import numpy as np

from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.goal_function import GoalFunction, Pairs


class _Evidence:
    """How real steps went on that some rule takes for ends."""

    def __init__(self) -> None:
        self.ended = self.continued = 0

    def count(self, predicted: np.ndarray, ended: np.ndarray) -> None:
        hits = int(np.count_nonzero(predicted & ended))
        self.ended += hits
        self.continued += int(np.count_nonzero(predicted)) - hits

    @property
    def refuted(self) -> bool:
        # Not by one step in many: storing a goal as float32 can move it across a threshold.
        return 50 * self.continued > self.ended


class TerminationRule:
    """
    Combines ``compute_terminated`` with what real episodes show, as a wrapper may add ends or remove them.

    :param function: ``compute_terminated``, if there is one
    :param ends_on_success: What earlier episodes showed; it holds until newer ones speak
    """

    def __init__(self, function: GoalFunction | None, ends_on_success: bool) -> None:
        self.function, self.ends_on_success = function, ends_on_success
        self._by_function, self._by_reward = _Evidence(), _Evidence()
        self._reached_rewards: set[float] = set()
        # The best reward at which the function went on, and the worst at which it ended the episode.
        self._goes_on_up_to, self._ends_from = -np.inf, np.inf
        # The best reward of a real step that went on, and the rewards of real ends that beat it.
        self._best_ongoing, self._better_ends = -np.inf, np.empty(0)
        self._warned = False

    @property
    def success_reward(self) -> float | None:
        """The reward for a reached goal, if it is always the same."""
        return next(iter(self._reached_rewards)) if len(self._reached_rewards) == 1 else None

    @property
    def undecided(self) -> bool:
        return not (self._by_reward.ended or self._by_reward.continued or self.function_ends)

    def would_learn_from(self, last_reward: float) -> bool:
        """Whether an episode that ended with this reward is the first real success, which may change every end."""
        return self.undecided and last_reward == self.success_reward

    @property
    def function_ends(self) -> bool:
        """Whether the function is in use, and has been seen to end an episode."""
        return self.function is not None and self._ends_from < np.inf

    def try_out(self, pairs: Pairs) -> None:
        """Stop using a method that only raises, as the abstract one of a GoalEnv does."""
        try:
            if self.function:
                self.function(pairs)
        except HindsightError:
            if self.function and self.function.explicit:
                raise
            self.function = None

    def _ask(self, pairs: Pairs, rewards: np.ndarray, check_batching: bool = False) -> np.ndarray:
        assert self.function is not None
        ends = (self.function.check_batching(pairs) if check_batching else self.function(pairs)) != 0
        self._goes_on_up_to = rewards.max(initial=self._goes_on_up_to, where=~ends)
        self._ends_from = rewards.min(initial=self._ends_from, where=ends)
        return ends

    def learn(self, pairs: Pairs, rewards: np.ndarray, reached: slice, ended: np.ndarray, check_batching: bool) -> None:
        """
        :param pairs: Real steps first, then made-up ones
        :param reached: The pairs whose two goals are equal
        :param ended: Which of the real steps ended their episode
        :param check_batching: Whether to compare batched calls with single ones
        """
        if len(self._reached_rewards) < 2:
            self._reached_rewards.update(rewards[reached].tolist())
        if self.function:
            self._by_function.count(self._ask(pairs, rewards, check_batching)[: len(ended)], ended)
            if self._by_function.refuted and not self.function.explicit:
                self.function = None
        rewards = rewards[: len(ended)]
        self._by_reward.count(rewards == self.success_reward, ended)
        if self._by_reward.ended or self._by_reward.continued:
            self.ends_on_success = not self._by_reward.refuted
        if not (self._warned or self.function_ends or self._by_success):
            self._look_for_unexplained_ends(rewards, ended)

    def _look_for_unexplained_ends(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        self._best_ongoing = rewards.max(initial=self._best_ongoing, where=~ended)
        ends = np.append(self._better_ends[-100:], rewards[ended])
        self._better_ends = ends = ends[ends > self._best_ongoing]
        if len(ends) >= 10 and self._best_ongoing > -np.inf and not (self.function and self.function.explicit):
            self._warned = True
            warnings.warn(
                f"Episodes seem to end near the goal: {len(ends)} ended with a reward of {ends.min():.4g} or more, "
                f"and no step that went on had over {self._best_ongoing:.4g}. The reward does not show exactly where, "
                "so relabelled transitions keep their real ends. Give the env a compute_terminated(achieved_goal, "
                "desired_goal, info) method, or pass replay_buffer_kwargs=dict(compute_terminated=...).",
                ShapefixWarning,
                stacklevel=2,
            )

    @property
    def _by_success(self) -> bool:
        explicit = self.function is not None and self.function.explicit
        return self.ends_on_success and self.success_reward is not None and not explicit

    @property
    def active(self) -> bool:
        return self.function is not None or self._by_success

    def __call__(self, pairs: Pairs, rewards: np.ndarray) -> np.ndarray:
        """Which of these pairs, with these rewards, end an episode."""
        function = self.function
        if function is None:
            ends: np.ndarray = np.zeros(len(rewards), bool)
        elif function.batched or function.explicit or function.reads_info or self._goes_on_up_to >= self._ends_from:
            ends = self._ask(pairs, rewards)
        else:
            # Calls are slow, and so far one threshold on the reward has told every answer. Ask only inside the gap.
            ends = rewards >= self._ends_from
            (unsure,) = ((rewards > self._goes_on_up_to) != ends).nonzero()
            if len(unsure):
                ends[unsure] = self._ask(pairs.take(unsure), rewards[unsure])
        return ends | (rewards == self.success_reward) if self._by_success else ends
