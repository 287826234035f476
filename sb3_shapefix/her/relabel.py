"""What a stored step would have shown, earned and led to, had its goal been another."""

from collections.abc import Callable

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.envs.remote import runner
from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her.end_rewards import EndRewards
from sb3_shapefix.her.goal_function import GoalFunction, Pairs, join_pairs
from sb3_shapefix.her.observation import OBSERVATION, GoalColumns, ObservationFunction, mixing_error
from sb3_shapefix.her.reward_checks import OWN_REWARD, unexplained
from sb3_shapefix.her.termination import TerminationRule
from sb3_shapefix.her.transitions import Rows, Transitions, has_info
from sb3_shapefix.her.wrappers.probe import GoalUse
from sb3_shapefix.her.wrappers.trace import REWARD, TERMINATED, Method, trace_goals
from sb3_shapefix.her.wrappers.transforms import Goals

#: The functions that a user may pass to the buffer
FUNCTION_NAMES = (REWARD, TERMINATED, OBSERVATION)


class Relabeller:
    """
    All that hindsight needs from one env. The first env of ``venv`` speaks for all.

    :param functions: The user's own functions, by name
    :param pass_infos: Whether ``compute_reward`` gets infos even if it is not seen to read them
    """

    def __init__(self, venv: VecEnv, functions: dict[str, Callable], pass_infos: bool) -> None:
        run = runner(venv)
        self.pipeline, trace = trace_goals(venv, run)
        self.achieved_keys, self.desired_keys = (goal.keys for goal in self.pipeline.stored)
        self.observation: ObservationFunction | GoalColumns
        if OBSERVATION in functions:
            self.observation = ObservationFunction(functions[OBSERVATION], self.desired_keys)
        elif GoalUse.OTHER in trace.goal_users:
            raise mixing_error(trace.goal_users[GoalUse.OTHER])
        else:
            self.observation = GoalColumns(self.achieved_keys, self.desired_keys, trace.goal_users.get(GoalUse.AFFINE))

        def function(name: str) -> GoalFunction | None:
            if name in functions:
                return GoalFunction(name, self.pipeline.above_users_wrappers(), functions[name])
            if isinstance(method := trace.methods.get(name), Method):
                return GoalFunction(name, self.pipeline.above(method.n_below), (run, method.depth))
            return None

        reward = function(REWARD)
        if reward is None:
            reason = trace.methods.get(REWARD)
            problem = f"The env's compute_reward needs its own goals, but the wrapper {reason}"
            raise HindsightError(f"{problem if reason else 'The env has no compute_reward method'}. {OWN_REWARD}.")
        self.reward, self.termination = reward, TerminationRule(function(TERMINATED))
        reward.reads_info = pass_infos
        self.tried_out = False
        #: Whether some real steps earn the same for every goal, so that their reward does not show a reached one
        self.has_flat_steps = False
        #: Whether the steps of an earlier env earned another reward than this env's
        self.reward_changed = False
        #: What ``step`` pays when an episode ends away from its goal, and when it ends at it
        self.crashes, self.goal_ends = EndRewards(), EndRewards()
        #: Whether ``step`` has been seen to add a penalty when it truncates an episode
        self.penalises_truncation = False

    @property
    def reads_info(self) -> bool:
        function = self.termination.function
        return self.reward.reads_info or (function is not None and function.reads_info)

    def real_pairs(self, steps: Transitions) -> Pairs:
        achieved = [steps.next_observations[key] for key in self.achieved_keys]
        return Pairs(achieved, [steps.observations[key] for key in self.desired_keys], steps.infos)

    def equal_pairs(self, pairs: Pairs) -> Pairs:
        """The same outcomes and infos, each with itself as its goal."""
        return Pairs(pairs.achieved, self.pipeline.as_desired(pairs.achieved, np.zeros(pairs.size, int)), pairs.infos)

    def try_out(self, real: Pairs) -> None:
        """Find out early whether the functions work at all, and whether they read ``info``."""
        pairs = join_pairs(real, self.equal_pairs(real))
        self.reward(pairs)
        self.termination.try_out(pairs)
        self.tried_out = True

    def can_judge(self, pairs: Pairs) -> np.ndarray:
        """Which pairs have all that the functions need: their info, and goals that no wrapper has clipped."""
        usable = np.ones(pairs.size, bool) if pairs.infos is None else has_info(pairs.infos)
        if self.reward.pipeline.clipper:
            usable &= ~self.reward.pipeline.is_clipped(pairs.achieved, pairs.desired)
        return usable

    def relabel(self, batch: Transitions, rows: Rows, goals: Goals, next_goals: Goals, n_steps: int) -> Rows:
        """
        Give some ``rows`` of ``batch`` new goals in place: one for the observation, and one for the next.

        :param n_steps: The rows come in windows of this length. One with a step that cannot be judged stays real.
        :return: The rows that were changed
        """
        if batch.infos is not None or self.reward.pipeline.clipper:
            real = self.real_pairs(batch).take(rows)
            usable = self.can_judge(real) & self.can_judge(real._replace(desired=goals))
            if not usable.all():
                usable = usable.reshape(-1, n_steps).all(axis=1).repeat(n_steps)
                rows = np.arange(len(batch.slots))[rows][usable]
                goals, next_goals = ([array[usable] for array in some] for some in (goals, next_goals))
                if not len(rows):
                    return rows
        batch.rewards[rows], batch.dones[rows] = self._score(batch, rows, goals)
        for observations, new_goals in (batch.observations, goals), (batch.next_observations, next_goals):
            by_key = dict(zip(self.desired_keys, new_goals, strict=True))
            self.observation.relabel(observations, rows, by_key)
            for key, goal in by_key.items():
                observations[key][rows] = goal
        return rows

    def rescore(self, batch: Transitions, chosen: np.ndarray) -> None:
        """Give the ``chosen`` steps of an earlier env the rewards and ends that this env has for their own goals."""
        (rows,) = (chosen & self.can_judge(self.real_pairs(batch))).nonzero()
        if len(rows):
            goals = [batch.observations[key][rows] for key in self.desired_keys]
            rewards, batch.dones[rows] = self._score(batch, rows, goals)
            if self.reward_changed:
                batch.rewards[rows] = rewards

    def _score(self, batch: Transitions, rows: Rows, goals: Goals) -> tuple[np.ndarray, np.ndarray]:
        """
        The rewards and ends of real steps under ``goals``.

        An end that its own goal does not explain is a crash, and stays. A step that still ends its episode in the
        same way keeps what ``step`` added to ``compute_reward``. A crash is paid as this env pays crashes if that is
        a fixed reward, or if the step is from an env with another reward.
        """
        real = self.real_pairs(batch)
        achieved, infos = [array[rows] for array in real.achieved], None if real.infos is None else real.infos[rows]
        stops = batch.dones + batch.timeouts if self.penalises_truncation else batch.dones
        (ended,) = stops[rows].astype(bool).nonzero()
        if not len(ended):
            return self._judge(Pairs(achieved, goals, infos))
        count, last = len(goals[0]), np.arange(len(batch.slots))[rows][ended]
        real, paid, succeeded = real.take(last), batch.rewards[last], batch.success_table.take(batch.slots[last])
        rewards, ends = self._judge(join_pairs(Pairs(achieved, goals, infos), real))
        at_goal, computed, terminated = ends[count:], rewards[count:], batch.dones[last] > 0
        if self.termination.reach is not None:
            at_goal |= succeeded
        extra, repaid = unexplained(computed, paid), np.zeros(len(last), bool)
        if batch.inherited is not None and (inherited := batch.inherited[last]).any():
            at_goal |= inherited & (succeeded | (self.gaps(real)[1] == 0))
            repaid = inherited & self.reward_changed
        crashed = terminated & ~at_goal
        ends[ended] = still_ends = ends[ended] | crashed
        if np.count_nonzero(extra) or np.count_nonzero(repaid):
            keeps_extra = np.where(terminated, still_ends, ~still_ends & (extra < 0)) & ~repaid
            by_rule = crashed & (repaid | (self.crashes.fixed is not None))
            earned = rewards[ended]
            rewards[ended] = np.where(by_rule, self.crashes.rewards(earned), earned + extra * keeps_extra)
        return rewards[:count], ends[:count]

    def _judge(self, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of ``pairs``, and whether they end an episode."""
        reach, ends = self.termination.reach, self.termination.predict(pairs)
        if reach is None:
            rewards = self.reward(pairs)
        else:
            rewards, gaps = self.gaps(pairs, self.has_flat_steps)
            ends |= gaps <= reach
        if self.goal_ends.is_exact and self.goal_ends.extra:
            rewards = np.where(ends, self.goal_ends.rewards(rewards), rewards)
        return rewards, ends

    def gaps(self, pairs: Pairs, find_flat_steps: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """
        A goal is reached if it earns what an equal pair earns with the same info.

        :param find_flat_steps: Whether to give an infinite gap to unequal pairs that would earn it with any goal
        :return: The rewards of ``pairs``, and how far each is from that
        """
        equal = self.equal_pairs(pairs)
        rewards, when_reached = self.reward(join_pairs(pairs, equal)).reshape(2, -1)
        gaps = np.abs(rewards - when_reached)
        if find_flat_steps:
            goals = map(self.reward.pipeline.undo_desired, (pairs.desired, equal.desired))
            unequal = [(one != other).reshape(pairs.size, -1).any(axis=1) for one, other in zip(*goals, strict=True)]
            (rows,) = ((gaps == 0) & np.any(unequal, axis=0)).nonzero()
            if len(rows):
                gaps[rows] = np.where(self.reward.depends_on_goal(pairs.take(rows), rewards[rows]), 0, np.inf)
        return rewards, gaps
