"""Rewards and ends for other goals, and the checks that hold them against real episodes."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_shapefix.envs.remote import runner
from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.ends import EndRule
from sb3_shapefix.her.functions import GoalCallable, GoalFunction, Pairs
from sb3_shapefix.her.layout import REWARD, TERMINATED, Site, trace_goals
from sb3_shapefix.her.stages import ACHIEVED, DESIRED, Goals

_MADE_UP = 16  # pairs of each kind that a review adds to the real ones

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
        self.layout = layout = trace_goals(venv, run)
        self.keys: list[list[Any]] = [[leaf.path[0] for leaf in side.leaves] for side in layout.stored]
        self._shapes = [side.shapes for side in layout.stored]

        def function(name: str) -> GoalFunction | None:
            site = layout.user_site if name in functions else layout.sites.get(name)
            return GoalFunction(name, site, run, functions.get(name)) if isinstance(site, Site) else None

        reward = function(REWARD)
        if reward is None:
            reason = layout.sites.get(REWARD)
            problem = f"The env's compute_reward needs its own goals, but the wrapper {reason}"
            raise HindsightError(f"{problem if reason else 'The env has no compute_reward method'}. {_REMEDY}.")
        self.reward, self.ends = reward, EndRule(function(TERMINATED), ends_on_success)
        reward.reads_info = pass_infos
        self.tried_out = self._warned = False
        self._reviews = 0

    @property
    def reads_info(self) -> bool:
        return self.reward.reads_info or (self.ends.function is not None and self.ends.function.reads_info)

    def read(self, role: int, observations: dict[str, np.ndarray]) -> list[Goals]:
        """One of the goals in a batch of stored observations, at each height of the layout."""
        arrays = zip(map(observations.__getitem__, self.keys[role]), self._shapes[role], strict=True)
        return self.layout.descend(role, [array.reshape(len(array), *shape) for array, shape in arrays])

    def _with_made_up(self, real: Pairs, count: int) -> tuple[Pairs, slice]:
        """Add pairs whose goal is reached, and pairs with another row's outcome as their goal."""
        rows = np.arange(min(count, _MADE_UP)) * count // min(count, _MADE_UP)
        own, other = real.take(np.concatenate((rows, rows))), real.take(np.concatenate((rows, rows[::-1])))
        goals = self.layout.as_desired(other.achieved, np.zeros(2 * len(rows), np.int64))
        return real.followed_by(own._replace(desired=goals)), slice(count, count + len(rows))

    def try_out(self, real: Pairs) -> None:
        """Find out early whether the functions work at all, and whether they read ``info``."""
        pairs, _ = self._with_made_up(real, len(real.achieved[0][0]))
        self.reward(pairs)
        self.ends.try_out(pairs)
        self.tried_out = True

    def review(self, real: Pairs, rewards: np.ndarray, ended: np.ndarray, telling: np.ndarray) -> None:
        """
        Learn from real steps.

        :param rewards: What ``step`` returned for them
        :param ended: Which ones ended their episode, other than by a time limit
        :param telling: Which ones are evidence; the others only serve as example goals
        """
        if not self.tried_out:
            self.try_out(real)
        order = np.argsort(~telling, kind="stable")
        evidence = order[: np.count_nonzero(telling)]
        pairs, reached = self._with_made_up(real.take(order), len(order))
        self._reviews += 1
        audit = self._reviews.bit_count() == 1  # at doubling intervals
        computed = (self.reward.audit(pairs) if audit else self.reward(pairs)).astype(np.float32)
        self.ends.review(pairs, computed, reached, ended[evidence], audit)
        self._compare(computed[: len(evidence)], rewards[evidence])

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

    def relabel(
        self, pairs: Pairs, real_goals: dict[str, np.ndarray], dones: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        :param pairs: What was achieved, and the new goals
        :param real_goals: Stored observations with the goals that were pursued
        :param dones: The real ends
        :return: The new rewards and ends
        """
        if not self.ends.active:
            return self.reward(pairs), dones
        count, (ended,) = len(dones), dones.astype(bool).nonzero()
        if len(ended):  # judged with the real goal too, to tell an end at the goal from a crash
            desired = self.read(DESIRED, {key: real_goals[key][ended] for key in self.keys[DESIRED]})
            pairs = pairs.followed_by(pairs.take(ended)._replace(desired=desired))
        rewards = self.reward(pairs).astype(np.float32)
        ends = self.ends(pairs, rewards)
        if len(ended):
            ends[ended] |= ~ends[count:]
        return rewards[:count], ends[:count]

    def pairs(self, observations: dict, next_observations: dict, infos: np.ndarray | None) -> Pairs:
        """The real pairs of a batch of stored transitions."""
        return Pairs(self.read(ACHIEVED, next_observations), self.read(DESIRED, observations), infos)
