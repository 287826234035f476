"""Holding the relabeller against stored steps, and teaching it what they show."""

from dataclasses import dataclass, replace

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_shapefix.errors import HindsightError
from sb3_shapefix.her import reward_checks
from sb3_shapefix.her.end_rewards import EndRewards
from sb3_shapefix.her.goal_function import Pairs, join_pairs
from sb3_shapefix.her.normalization import cover_goals
from sb3_shapefix.her.relabel import Relabeller
from sb3_shapefix.her.reward_checks import differ
from sb3_shapefix.her.storage import EpisodeStorage
from sb3_shapefix.her.termination import Outcomes
from sb3_shapefix.her.transitions import Transitions, read_transitions
from sb3_shapefix.replay.tables import gather

_MAX_CANDIDATES = 50_000  # the transitions that an audit chooses from
_N_CHOSEN = 64  # transitions of each kind that it hands to the env
_SAMPLES_BETWEEN, _ROWS_BETWEEN = 100, 1000
_MAX_CLIPPED_SHARE = 0.1


def _spread(items: np.ndarray, count: int) -> np.ndarray:
    return items if len(items) <= count else items[np.arange(count) * len(items) // count]


def _most_informative(buffer: EpisodeStorage, slots: np.ndarray, count: int) -> np.ndarray:
    """``count`` each of all kinds, of terminations, of truncations, and of those with the best rewards."""
    if len(slots) <= 3 * count:
        return slots
    best = slots[np.argpartition(buffer.rewards.take(slots), -count)[-count:]]
    timeouts = buffer.timeouts.take(slots)
    kinds = slots, slots[buffer.dones.take(slots) > timeouts], slots[timeouts > 0], best
    return np.unique(np.concatenate([_spread(kind, count) for kind in kinds]))


@dataclass
class Findings:
    """What audits have found out about the env that filled a buffer. It is saved with it. None is unknown."""

    #: Whether episodes ended at the goal where ``compute_terminated`` did not say so
    ends_beyond_function: bool | None = None
    #: What ``step`` added to ``compute_reward`` in a crash, if there was one
    crash_reward: float | None = None
    #: Whether it added a penalty to a truncation, if there was one
    penalises_truncation: bool | None = None
    #: If ``step`` was seen to differ from ``compute_reward``: the fields of those Pairs, and the latter's values
    disagreement: tuple[tuple, np.ndarray] | None = None
    #: What ``step`` added when an episode ended at its goal, if one did
    goal_bonus: float | None = None


@dataclass
class _Examined:
    """Real steps, with what they were paid and what the attached env makes of them."""

    pairs: Pairs
    paid: np.ndarray
    computed: np.ndarray
    truncated: np.ndarray
    outcomes: Outcomes

    @property
    def crashed(self) -> np.ndarray:
        """An end is taken for a crash if it is penalised, or no nearer to the goal than a step that went on."""
        gaps, ended, *_ = self.outcomes
        unlike_success = (self.paid < self.computed) | (gaps >= gaps.min(initial=np.inf, where=~ended))
        return ended & ~self.outcomes.ended_at_goal & unlike_success

    @property
    def ended_by_goal(self) -> np.ndarray:
        """The ends that relabelling recomputes."""
        return self.outcomes.ended_at_goal | (self.outcomes.ended & self.outcomes.predicted)

    @property
    def penalised_truncations(self) -> np.ndarray:
        return self.truncated & (reward_checks.unexplained(self.computed, self.paid) < 0)


class Auditor:
    """
    Shows the relabeller the steps that are added under one env, at a cost that does not grow with the buffer.

    :param earlier: What is known about the steps that are stored already, which this class calls inherited
    """

    def __init__(self, earlier: Findings) -> None:
        self.findings, self._earlier = Findings(), earlier
        #: Rows that are new since the last audit, and rows that audits have seen
        self.n_new = self.n_seen = 0
        #: Whether inherited steps have other rewards or ends in this env than those that are stored
        self.inherited_differ = False
        self._inherited: Outcomes | None = None
        self._crashes, self._inherited_crashes = EndRewards(), EndRewards()
        self._goal_ends, self._inherited_goal_ends = EndRewards(), EndRewards()
        self._samples_left = self._next_thorough = self._n_examined = self._n_clipped = 0
        self._least_reached_reward, self._has_run, self._uses_goals = np.inf, False, False

    def is_due(self) -> bool:
        """Called once for each sample."""
        self._samples_left -= 1
        return not self._has_run or (
            self.n_new > 0 and (self._samples_left < 0 or self.n_new >= min(self.n_seen / 4, _ROWS_BETWEEN))
        )

    def note_termination(self, reward: float, succeeded: bool) -> None:
        """The first real success may change every end, so it does not wait for its turn."""
        if succeeded or reward >= self._least_reached_reward:
            self._samples_left = 0

    def run(self, buffer: EpisodeStorage, relabeller: Relabeller, normalizer: VecNormalize | None) -> None:
        size, n_envs, stop = buffer.size(), buffer.n_envs, buffer.pos * buffer.n_envs
        n_new = min(self.n_new, size)
        thorough = self.n_seen + self.n_new >= self._next_thorough
        if thorough:
            self._learn_observations(buffer, relabeller)
        if not self._has_run and n_new < size:
            ages = n_new * n_envs + np.arange(0, (size - n_new) * n_envs, 1 + size * n_envs // _MAX_CANDIDATES)
            slots = _most_informative(buffer, (stop - 1 - ages) % buffer.dones.size, 8 * _N_CHOSEN)
            if inherited := self._examine(read_transitions(buffer, slots), relabeller, thorough):
                self._inherit(inherited, relabeller)
        if n_new:
            slots = np.arange(stop - min(n_new * n_envs, _MAX_CANDIDATES), stop) % buffer.dones.size
            steps = read_transitions(buffer, _most_informative(buffer, slots, _N_CHOSEN))
            if own := self._examine(steps, relabeller, thorough):
                self._learn(own, relabeller)
            if normalizer is not None:
                _cover(buffer, relabeller, normalizer, _spread(slots, 4 * _N_CHOSEN), n_new * n_envs)
        self.n_new, self.n_seen = 0, self.n_seen + self.n_new
        self._has_run, self._samples_left = True, _SAMPLES_BETWEEN
        if thorough:
            self._next_thorough = self.n_seen * 3 // 2
        self._share_end_rewards(relabeller)
        self.inherited_differ = self._inherited is not None and (
            relabeller.reward_changed or relabeller.termination.contradicts(self._inherited)
        )

    def _share_end_rewards(self, relabeller: Relabeller) -> None:
        crashes, goal_ends = self._crashes, self._goal_ends
        if self.findings.disagreement is None and self._earlier.disagreement is None:
            relabeller.reward_changed |= crashes.contradicts(self._inherited_crashes)
            relabeller.reward_changed |= goal_ends.contradicts(self._inherited_goal_ends)
        if not relabeller.reward_changed:
            crashes, goal_ends = crashes.or_else(self._inherited_crashes), goal_ends.or_else(self._inherited_goal_ends)
        relabeller.crashes, relabeller.goal_ends = crashes, goal_ends

    def lasting_findings(self) -> Findings:
        """What to save with the buffer: what is known about its own steps, or else about the inherited ones."""
        known = {name: value for name, value in vars(self.findings).items() if value is not None}
        return replace(self._earlier, **known)

    def _learn_observations(self, buffer: EpisodeStorage, relabeller: Relabeller) -> None:
        """Show it steps from all over the buffer, and the first steps of their episodes."""
        n_envs, total = buffer.n_envs, buffer.size() * buffer.n_envs
        slots = np.arange(total) if total <= 200 else np.random.default_rng(total).integers(total, size=200)
        starts = buffer.ep_start.take(slots) * n_envs + slots % n_envs
        firsts = np.unique(starts)
        observations = {
            key: np.concatenate((gather(table, firsts), gather(buffer.next_observations[key], slots)))
            for key, table in buffer.observations.items()
        }
        episodes = np.concatenate((firsts, starts))
        relabeller.observation.learn(observations, episodes, np.arange(len(episodes)) < len(firsts))

    def _examine(self, steps: Transitions, relabeller: Relabeller, thorough: bool) -> _Examined | None:
        reward, pairs = relabeller.reward, relabeller.real_pairs(steps)
        self._limit_clipping(pairs, relabeller)
        (rows,) = relabeller.can_judge(pairs).nonzero()
        if not len(rows):
            return None
        if thorough:
            self._check_functions(pairs.take(_spread(rows, _N_CHOSEN)), relabeller)
        # If the goal changed during a step, it is not known which one the reward was for.
        rows = rows[_kept_their_goal(steps, relabeller)[rows]]
        if not len(rows):
            return None
        pairs, paid, ended = pairs.take(rows), steps.rewards[rows], steps.dones[rows] > 0
        computed, gaps = relabeller.gaps(pairs)
        succeeded = steps.success_table.take(steps.slots[rows])
        outcomes = Outcomes(gaps, ended, succeeded, relabeller.termination.predict(pairs))
        self._uses_goals |= bool(((gaps > 0) & (gaps < np.inf)).any())
        if not self._uses_goals:
            some = pairs.take(_spread(np.arange(pairs.size), 16))
            reward_checks.require_use_of_goals(reward, relabeller.equal_pairs(some), bool(differ(computed, paid).any()))
        if thorough:
            flags = reward_checks.success_flags(pairs, gaps)
            reward_checks.require_no_use_of(flags, reward, pairs.take(_spread(np.arange(pairs.size), _N_CHOSEN)))
        relabeller.has_flat_steps |= bool(np.isinf(gaps[~ended]).any())
        return _Examined(pairs, paid, computed, steps.timeouts[rows] > 0, outcomes)

    def _limit_clipping(self, pairs: Pairs, relabeller: Relabeller) -> None:
        pipeline = relabeller.reward.pipeline
        if pipeline.clipper:
            self._n_examined += pairs.size
            self._n_clipped += int(pipeline.is_clipped(pairs.achieved, pairs.desired).sum())
            if self._n_clipped > _MAX_CLIPPED_SHARE * self._n_examined:
                raise HindsightError(
                    f"The env's compute_reward needs its own goals, but the wrapper {pipeline.clipper} has clipped "
                    f"them in {self._n_clipped} of {self._n_examined} checked transitions. Widen its limits. Or: "
                    f"{reward_checks.OWN_REWARD}."
                )

    def _check_functions(self, real: Pairs, relabeller: Relabeller) -> None:
        """Decide how they are called, on real goals, reached goals, and the outcomes of other steps."""
        equal = relabeller.equal_pairs(real)
        pairs = join_pairs(join_pairs(real, equal), real._replace(desired=[goals[::-1] for goals in equal.desired]))
        relabeller.try_out(pairs.take(slice(1)))
        when_reached = relabeller.reward.check_batching(pairs)[real.size : 2 * real.size]
        self._least_reached_reward = min(self._least_reached_reward, np.float32(when_reached.min()).item())
        relabeller.termination.check_function(pairs)

    def _learn(self, steps: _Examined, relabeller: Relabeller) -> None:
        findings, termination, crashed = self.findings, relabeller.termination, steps.crashed
        termination.learn(steps.outcomes)
        findings.ends_beyond_function = termination.reach is not None
        extra = reward_checks.unexplained(steps.computed, steps.paid)
        by_goal = steps.ended_by_goal
        self._crashes.add(steps.paid[crashed], steps.computed[crashed])
        self._goal_ends.add(steps.paid[by_goal], steps.computed[by_goal])
        findings.crash_reward, findings.goal_bonus = self._crashes.extra, self._goal_ends.extra
        if steps.truncated.any():
            findings.penalises_truncation = findings.penalises_truncation or bool(steps.penalised_truncations.any())
            relabeller.penalises_truncation |= findings.penalises_truncation
        wrong = (extra != 0) & ~crashed & ~steps.penalised_truncations & ~(by_goal & self._goal_ends.is_exact)
        if findings.disagreement is None and _is_more_than_noise(wrong, relabeller):
            findings.disagreement = tuple(steps.pairs), steps.computed
            relabeller.reward_changed = False  # compute_reward is not the whole reward, so it cannot replace any
            reward_checks.warn_of_disagreement(steps.computed, steps.paid, wrong)

    def _inherit(self, steps: _Examined, relabeller: Relabeller) -> None:
        """Find out whether this env would have paid and ended the inherited steps as they are stored."""
        earlier = self._earlier
        # A penalty that only `step` added is no sign of another reward, unless the earlier env is known to add none.
        crashes = steps.crashed & (earlier.crash_reward != 0)
        truncations = steps.penalised_truncations & (earlier.penalises_truncation is not False)
        relabeller.penalises_truncation = bool(truncations.any())
        bonuses = steps.ended_by_goal & bool(earlier.goal_bonus)
        self._inherited_crashes.add(steps.paid[crashes], steps.computed[crashes])
        self._inherited_goal_ends.add(steps.paid[bonuses], steps.computed[bonuses])
        if earlier.disagreement is None:
            wrong = differ(steps.computed, steps.paid) & ~(crashes | truncations | bonuses)
            changed = _is_more_than_noise(wrong, relabeller)
        else:  # the stored rewards never were those of compute_reward, so the two functions are compared
            fields, computed = earlier.disagreement
            changed = bool(differ(relabeller.reward(Pairs(*fields)), computed).any())
        relabeller.reward_changed, self._inherited = changed, steps.outcomes
        if earlier.ends_beyond_function or relabeller.termination.function is None:
            relabeller.termination.assume(steps.outcomes)
            self.findings.ends_beyond_function = relabeller.termination.reach is not None


def _kept_their_goal(steps: Transitions, relabeller: Relabeller) -> np.ndarray:
    pipeline = relabeller.reward.pipeline
    before, after = (
        pipeline.undo_desired([observations[key] for key in relabeller.desired_keys])
        for observations in (steps.observations, steps.next_observations)
    )
    tolerance = 1e-2 if pipeline.approximate else 1e-5
    same = [np.isclose(*both, rtol=0, atol=tolerance) for both in zip(before, after, strict=True)]
    return np.logical_and.reduce(np.hstack([leaf.reshape(len(leaf), -1) for leaf in same]), axis=1)


def _is_more_than_noise(wrong: np.ndarray, relabeller: Relabeller) -> bool:
    """A wrapper that rounds goals moves a few of them across the threshold of a sparse reward."""
    return bool(wrong.sum() > (1 + len(wrong) // 20 if relabeller.reward.pipeline.approximate else 0))


def _cover(
    buffer: EpisodeStorage, relabeller: Relabeller, normalizer: VecNormalize, slots: np.ndarray, count: int
) -> None:
    achieved = [gather(buffer.next_observations[key], slots) for key in relabeller.achieved_keys]
    goals = relabeller.pipeline.as_desired(achieved, buffer.index.elapsed(slots) + 1)
    cover_goals(normalizer, dict(zip(relabeller.desired_keys, goals, strict=True)), count)
