"""Rewards and ends for other goals, and the checks that hold them against real episodes."""

import warnings

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.envs.remote import runner
from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.goal_function import GoalCallable, GoalFunction, Pairs, join_pairs
from sb3_shapefix.her.termination import TerminationRule
from sb3_shapefix.her.transitions import Transitions
from sb3_shapefix.her.wrappers.pipeline import REWARD, TERMINATED, Method, trace_goals
from sb3_shapefix.her.wrappers.transforms import Goals

_MADE_UP = 16  # pairs of each kind that an audit adds to the real ones

_REMEDY = (
    "Pass replay_buffer_kwargs=dict(compute_reward=function), where function(achieved_goal, desired_goal, info) "
    "takes goals as your wrapped env returns them"
)


class Relabeller:
    """
    All that hindsight needs from one env. The first env of ``venv`` speaks for all.

    :param functions: The user's own ``compute_reward`` and ``compute_terminated``, where they gave one
    :param pass_infos: Whether ``compute_reward`` gets infos even if it is not seen to read them
    :param ends_on_success: What earlier episodes showed
    """

    def __init__(
        self, venv: VecEnv, functions: dict[str, GoalCallable], pass_infos: bool, ends_on_success: bool
    ) -> None:
        run = runner(venv)
        self.pipeline, methods = trace_goals(venv, run)
        self.achieved_keys, self.desired_keys = (goal.keys for goal in self.pipeline.stored)

        def function(name: str) -> GoalFunction | None:
            if name in functions:
                return GoalFunction(name, self.pipeline.above_users_wrappers(), functions[name])
            if isinstance(method := methods.get(name), Method):
                return GoalFunction(name, self.pipeline.above(method.n_below), (run, method.depth))
            return None

        reward = function(REWARD)
        if reward is None:
            reason = methods.get(REWARD)
            problem = f"The env's compute_reward needs its own goals, but the wrapper {reason}"
            raise HindsightError(f"{problem if reason else 'The env has no compute_reward method'}. {_REMEDY}.")
        self.reward, self.ends = reward, TerminationRule(function(TERMINATED), ends_on_success)
        reward.reads_info = pass_infos
        self.tried_out = self._warned = False
        self._n_audits = 0

    @property
    def reads_info(self) -> bool:
        return self.reward.reads_info or (self.ends.function is not None and self.ends.function.reads_info)

    def _real_pairs(self, steps: Transitions) -> Pairs:
        achieved = [steps.next_observations[key] for key in self.achieved_keys]
        return Pairs(achieved, [steps.observations[key] for key in self.desired_keys], steps.infos)

    def _with_made_up(self, real: Pairs) -> tuple[Pairs, slice]:
        """Add pairs whose goal is reached, which the slice selects, and pairs with another row's outcome as goal."""
        count = len(real.achieved[0])
        rows = np.arange(min(count, _MADE_UP)) * count // min(count, _MADE_UP)
        own, other = real.take(np.concatenate((rows, rows))), real.take(np.concatenate((rows, rows[::-1])))
        goals = self.pipeline.as_desired(other.achieved, np.zeros(2 * len(rows), np.int64))
        return join_pairs(real, own._replace(desired=goals)), slice(count, count + len(rows))

    def try_out(self, steps: Transitions) -> None:
        """Find out early whether the functions work at all, and whether they read ``info``."""
        pairs, _ = self._with_made_up(self._real_pairs(steps))
        self.reward(pairs)
        self.ends.try_out(pairs)
        self.tried_out = True

    def audit(self, steps: Transitions, from_this_env: bool) -> None:
        """Learn from real steps. Those of another env only serve as example goals."""
        if not self.tried_out:
            self.try_out(steps)
        # If the goal changed during a step, it is not known which one the reward was for.
        real, usable = self._real_pairs(steps), np.full(len(steps.slots), from_this_env)
        next_goals = [steps.next_observations[key] for key in self.desired_keys]
        for before, after in zip(*map(self.reward.pipeline.undo_desired, (real.desired, next_goals)), strict=True):
            usable &= np.isclose(before, after, atol=1e-5).reshape(len(usable), -1).all(axis=1)
        pairs, reached = self._with_made_up(real.take(np.argsort(~usable, kind="stable")))
        self._n_audits += 1
        check_batching = self._n_audits.bit_count() == 1  # at doubling intervals
        computed = (self.reward.check_batching if check_batching else self.reward)(pairs).astype(np.float32)
        self.ends.learn(pairs, computed, reached, steps.dones[usable] > 0, check_batching)
        self._compare(computed[: usable.sum()], steps.rewards[usable])

    def _compare(self, computed: np.ndarray, real: np.ndarray) -> None:
        gaps = np.abs(computed - real)
        wrong = gaps > 1e-3 * np.abs(real) + 1e-4 * np.abs(real).max(initial=0)
        if self._warned or not wrong.any():
            return
        self._warned, worst = True, gaps.argmax()
        warnings.warn(
            f"step() and compute_reward() disagree on {wrong.sum()} of {len(real)} checked transitions, at worst "
            f"{real[worst]:.4g} against {computed[worst]:.4g}, so relabelled transitions follow another reward than "
            "real ones. The reward of a goal env must depend on nothing but (achieved_goal, desired_goal, info): put "
            f"what else it needs into info. Then mend compute_reward, or replace it. {_REMEDY}.",
            ShapefixWarning,
            stacklevel=2,
        )

    def relabel(self, batch: Transitions, rows: np.ndarray | slice, outcomes: Goals, elapsed: np.ndarray) -> None:
        """
        Give some ``rows`` of ``batch`` new goals, in place.

        :param outcomes: Stored achieved goals, which are to be the new desired ones
        :param elapsed: How many steps of its episode came before each row
        """
        goals, next_goals = self.pipeline.as_desired(outcomes, elapsed), self.pipeline.as_desired(outcomes, elapsed + 1)
        real = self._real_pairs(batch).take(rows)
        batch.rewards[rows], batch.dones[rows] = self._score(real, goals, batch.dones[rows])
        for key, goal, next_goal in zip(self.desired_keys, goals, next_goals, strict=True):
            batch.observations[key][rows], batch.next_observations[key][rows] = goal, next_goal

    def _score(self, real: Pairs, goals: Goals, dones: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and ends of real steps under other goals."""
        pairs = Pairs(real.achieved, goals, real.infos)
        if not self.ends.active:
            return self.reward(pairs), dones
        count, (ended,) = len(dones), dones.astype(bool).nonzero()
        if len(ended):  # judged with the real goal too, to tell an end at the goal from a crash
            pairs = join_pairs(pairs, real.take(ended))
        rewards = self.reward(pairs).astype(np.float32)
        ends = self.ends(pairs, rewards)
        if len(ended):
            ends[ended] |= ~ends[count:]
        return rewards[:count], ends[:count]
