"""Hindsight replay: the goals that reach ``compute_reward``, and the rewards and ends that come back."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_shapefix.repros.goal_toys import (
    Goal,
    ImageWalk,
    MapGoals,
    NestedWalk,
    NumberedWalk,
    OffsetWalk,
    PitWalk,
    Reward,
    Step,
    Walk,
    flattened,
    learner,
    reached,
)
from sb3_shapefix.repros.scenario import Library, judge, refused, scenario
from sb3_shapefix.repros.toys import box

_ROWS = 200


def _judge_rewards(model: Any, scale: float = 1, newest: slice = slice(None)) -> str:
    batch = model.learn(60).replay_buffer.sample(_ROWS)
    rewards = batch.rewards.numpy().reshape(len(batch.rewards), -1)
    if rewards.shape != (_ROWS, 1):
        return judge(False, f"{rewards.size} rewards for {_ROWS} transitions")
    wrong = np.count_nonzero(rewards[:, 0] != -scale * ~reached(batch, newest))
    return judge(wrong == 0, f"{wrong} of {_ROWS} rewards are wrong")


@scenario(
    "sb3-1015",
    title="Upstream's SAC with HER; nested goals that the user's own wrapper flattens",
    upstream="compute_reward gets a flat batch, and crashes",
    ours="It gets the env's own goals, with only the buffer swapped",
    symptom="IndexError",
    report="sb3#1015",
)
def flattened_goals(library: Library) -> str:
    return _judge_rewards(learner(library, flattened(NestedWalk()), learning_starts=56))


@scenario(
    "her-nested-goals",
    title="HER with nested goals and no wrapper",
    upstream="Nested spaces are refused",
    ours="Trains",
    symptom="Nested observation spaces are not supported",
)
def nested_goals(library: Library) -> str:
    return _judge_rewards(learner(library, NestedWalk(), library.SAC, learning_starts=56))


class _NoAxis(Walk):
    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: object) -> Reward:
        far = np.linalg.norm(achieved_goal - desired_goal) > 0.5
        return np.full(achieved_goal.shape[:-1], -1.0 * far)


@scenario(
    "sb3-854",
    title="HER with a compute_reward that takes a norm without an axis",
    upstream="It is given a batch, and all rows get one reward",
    ours="It is called pair by pair, as a batched call disagrees",
    symptom="rewards are wrong",
    report="sb3#854",
)
def one_pair_at_a_time(library: Library) -> str:
    return _judge_rewards(learner(library, _NoAxis()))


@scenario(
    "sb3-627",
    title="HER on an env whose episodes end at the goal",
    upstream="Rewards are relabelled and ends are not, so values run on past the goal",
    ours="Ends follow the new goal",
    symptom="ends are wrong",
    report="sb3#627",
)
def ends_at_the_goal(library: Library) -> str:
    batch = learner(library, Walk(ends=True, size=3)).learn(100).replay_buffer.sample(_ROWS)
    wrong = np.count_nonzero(batch.dones.numpy()[:, 0] != reached(batch))
    return judge(wrong == 0, f"{wrong} of {_ROWS} ends are wrong")


@scenario(
    "her-rescaled-goals",
    title="HER under a wrapper that rescales goals",
    upstream="compute_reward gets the rescaled goals",
    ours="It gets the env's own",
    symptom="rewards are wrong",
)
def rescaled_goals(library: Library) -> str:
    return _judge_rewards(learner(library, MapGoals(Walk(), lambda goal: goal / 5 - 0.5, box(2))))


@scenario(
    "her-image-goals",
    title="HER with images as goals, channels last",
    upstream="compute_reward gets them channels first",
    ours="It gets the env's own layout",
    symptom="rewards are wrong",
)
def image_goals(library: Library) -> str:
    return _judge_rewards(learner(library, ImageWalk(), buffer_size=100))


@scenario(
    "her-discrete-goals",
    title="HER with Discrete goals",
    upstream="compute_reward gets a column of shape (batch, 1)",
    ours="It gets the env's own layout",
    symptom="Sizes of tensors must match|rewards for",
)
def discrete_goals(library: Library) -> str:
    return _judge_rewards(learner(library, NumberedWalk()))


@scenario(
    "her-frame-stack",
    title="HER under VecFrameStack",
    upstream="Whole stacks are compared, so a reached goal often counts as missed",
    ours="The newest frame decides",
    symptom="rewards are wrong",
)
def frame_stack(library: Library) -> str:
    return _judge_rewards(learner(library, VecFrameStack(DummyVecEnv([Walk]), 3)), newest=slice(-2, None))


@scenario(
    "her-reward-wrapper",
    title="HER under a RewardWrapper that multiplies by 10",
    upstream="Real rewards are -10, and relabelled ones -1",
    ours="One scale",
    symptom="rewards are wrong",
)
def reward_wrapper(library: Library) -> str:
    return _judge_rewards(learner(library, gym.wrappers.TransformReward(Walk(), lambda r: 10 * float(r))), scale=10)


class _Priced(Walk):
    def _info(self) -> dict:
        return {**super()._info(), "price": 3.0}

    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: Any) -> Reward:
        price = info.get("price", 1.0) if isinstance(info, dict) else np.array([i.get("price", 1.0) for i in info])
        return price * super().compute_reward(achieved_goal, desired_goal, info)


@scenario(
    "her-info",
    title="HER with a reward that reads info",
    upstream="It gets empty dicts, unless copy_info_dict is set",
    ours="Infos are kept when they are read",
    symptom="rewards are wrong",
)
def reward_reads_info(library: Library) -> str:
    return _judge_rewards(learner(library, _Priced()), scale=3)


class _FixedGoal(Walk):
    def reset(self, **kwargs: Any) -> tuple[dict, dict]:
        return super().reset(seed=kwargs.get("seed"), options={"goal": np.array([5, 5])})


@scenario(
    "her-normalized-goals",
    title="HER under VecNormalize, where the desired goal is always the same",
    upstream="Its variance is near 0, so all other goals are clipped to one value",
    ours="The statistics cover the relabelled goals",
    symptom="2 distinct",
)
def normalized_goals(library: Library) -> str:
    env = VecNormalize(DummyVecEnv([_FixedGoal]))
    batch = learner(library, env).learn(200).replay_buffer.sample(1000, env)
    count = len(batch.observations["desired_goal"].round(decimals=2)[:, 0].unique())
    return judge(count == 6, f"the goals 0 to 5 became {count} distinct values")


class _Penalized(Walk):
    def step(self, action: np.ndarray) -> Step:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward - 5 * (self.cell[0] == 0), terminated, truncated, info


@scenario(
    "her-hidden-penalty",
    title="HER where step() adds, in mid-episode, a penalty that compute_reward does not know",
    upstream="Relabelled rewards lack it, and nothing says so",
    ours="One warning, with the figures and the remedy",
    symptom="0 warning",
)
def hidden_penalty(library: Library) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learner(library, _Penalized(), learning_starts=40, train_freq=10).learn(100)
    count = sum("disagree" in str(warning.message) for warning in caught)
    return judge(count == 1, f"{count} warning(s)")


@scenario(
    "her-crash-penalty",
    title="HER where step() adds a penalty for a crash that ends the episode, as in parking-v0",
    upstream="Relabelled crashes are free",
    ours="They keep the penalty",
    symptom="crashes are free",
)
def crash_penalty(library: Library) -> str:
    batch = learner(library, PitWalk(in_info=False)).learn(100).replay_buffer.sample(_ROWS)
    rewards = batch.rewards[batch.next_observations["achieved_goal"][:, 0] == 0]
    free = int((rewards > -5).sum())
    return judge(free == 0, f"{free} of {len(rewards)} crashes are free")


@scenario(
    "her-crash-in-info",
    title="HER where episodes end at the goal, and compute_reward reads a crash penalty from info",
    upstream="Relabelled steps that reach their goal do not end",
    ours="A goal is reached if it earns what an equal pair earns with the same info",
    symptom="ends are wrong",
)
def crash_in_info(library: Library) -> str:
    model = learner(library, PitWalk(in_info=True, ends=True), replay_buffer_kwargs={"copy_info_dict": True})
    batch = model.learn(150).replay_buffer.sample(_ROWS)
    crashed = (batch.next_observations["achieved_goal"][:, 0] == 0).numpy()
    wrong = np.count_nonzero(batch.dones.numpy()[:, 0] != (reached(batch) | crashed))
    return judge(wrong == 0, f"{wrong} of {_ROWS} ends are wrong")


class _PaidByInfo(Walk):
    def compute_reward(self, achieved_goal: Goal, desired_goal: Goal, info: Any) -> Reward:
        return info["is_success"] - 1.0 if isinstance(info, dict) else np.array([i["is_success"] - 1.0 for i in info])


@scenario(
    "her-reward-ignores-goals",
    title="HER with a compute_reward that reads info['is_success'] and ignores its goals",
    upstream="A KeyError, and with copy_info_dict every new goal is paid as the real one was",
    ours="An error that says so, in check_env too",
    symptom="accepted without an error",
    report="sb3#1550",
)
def reward_ignores_goals(library: Library) -> str:
    with refused("never changes the reward"):
        learner(library, _PaidByInfo(), learning_starts=12, replay_buffer_kwargs={"copy_info_dict": True}).learn(14)
    return "refused, as another goal never changes the reward"


@scenario(
    "her-goal-in-observation",
    title="HER where observation holds goal - position",
    upstream="It keeps the old goal",
    ours="Columns that are affine in the goal are relabelled",
    symptom="show the old goal",
)
def goal_in_observation(library: Library) -> str:
    shown = learner(library, OffsetWalk()).learn(60).replay_buffer.sample(_ROWS).observations
    wrong = int((shown["observation"] != shown["desired_goal"] - shown["achieved_goal"]).any(dim=1).sum())
    return judge(wrong == 0, f"{wrong} of {_ROWS} observations show the old goal")


@scenario(
    "her-no-relabelling",
    title="HER with n_sampled_goal=0, or a batch of one",
    upstream="compute_reward gets an empty batch, which many cannot take",
    ours="Works",
    symptom="cannot reshape array of size 0",
)
def empty_batch(library: Library) -> str:
    for settings in ({"replay_buffer_kwargs": {"n_sampled_goal": 0}}, {"batch_size": 1}):
        learner(library, BitFlippingEnv(4, continuous=True), learning_starts=8, **settings).learn(12)
    return "trained with both"
