"""Hindsight replay: where episodes begin and end, and what happens between two runs."""

import io
from typing import Any

from stable_baselines3.common.callbacks import ConvertCallback

from sb3_shapefix.repros.goal_toys import DenseWalk, RoomWalk, Walk, learner
from sb3_shapefix.repros.scenario import Library, judge, refused, scenario

_ROWS = 500


def _judge_rooms(model: Any) -> str:
    batch = model.replay_buffer.sample(_ROWS)
    room = batch.observations["achieved_goal"][:, 0] // 10
    others = (batch.observations["desired_goal"], batch.next_observations["achieved_goal"])
    strays = int(((others[0][:, 0] // 10 != room) | (others[1][:, 0] // 10 != room)).sum())
    return judge(strays == 0, f"{strays} of {_ROWS} transitions mix two episodes")


@scenario(
    "her-second-learn",
    title="HER with a second call of learn()",
    upstream="The open episode is merged with the next, and lends it goals",
    ours="Goals stay in their episode",
    symptom="mix two episodes",
)
def second_learn(library: Library) -> str:
    return _judge_rooms(learner(library, RoomWalk()).learn(10).learn(12))


@scenario(
    "her-resume",
    title="HER, resumed after a callback stopped at the end of an episode",
    upstream="That end is never stored, so two episodes merge",
    ours="Goals stay in their episode",
    symptom="mix two episodes",
)
def resume(library: Library) -> str:
    model = learner(library, RoomWalk())
    model.learn(100, ConvertCallback(lambda *_: model.num_timesteps < 12))
    return _judge_rooms(model.learn(12, reset_num_timesteps=False))


@scenario(
    "her-set-env",
    title="HER after set_env() from a sparse reward to a dense one",
    upstream="Stored and relabelled rewards are still those of the old env",
    ours="All follow the new one",
    symptom="rewards are the old env's",
)
def set_env(library: Library) -> str:
    model = learner(library, Walk(), library.SAC).learn(24)
    model.set_env(env := DenseWalk())
    batch = model.replay_buffer.sample(_ROWS)
    goals = batch.next_observations["achieved_goal"].numpy(), batch.observations["desired_goal"].numpy()
    wrong = int((batch.rewards.numpy()[:, 0] != env.compute_reward(*goals, {})).sum())
    return judge(wrong == 0, f"{wrong} of {_ROWS} rewards are the old env's")


@scenario(
    "her-first-episode",
    title="HER where the first episode outlasts learning_starts, or never ends",
    upstream="An error that asks for a larger learning_starts",
    ours="It trains on the open episode",
    symptom="Unable to sample before the end of the first episode",
)
def first_episode(library: Library) -> str:
    model = learner(library, Walk(length=1000), library.SAC, learning_starts=5).learn(10)
    return judge(model._n_updates == 5, f"{model._n_updates} updates in the 5 steps after learning_starts")


@scenario(
    "her-n-steps",
    title="HER with n_steps=3",
    upstream="One-step returns",
    ours="One new goal serves the whole window",
    symptom="the lowest return is -1 ",
    report="sb3#2274",
)
def n_steps(library: Library) -> str:
    batch = learner(library, Walk(), library.SAC, n_steps=3, gamma=0.5).learn(24).replay_buffer.sample(_ROWS)
    lowest = float(batch.rewards.min())
    return judge(lowest == -1.75, f"the lowest return is {lowest:g} where three steps cost 1.75")


@scenario(
    "her-long-episode",
    title="HER with episodes of 25 steps and buffer_size=20",
    upstream="All but the last 5 steps of each are silently lost",
    ours="An error that names buffer_size",
    symptom="accepted without an error",
)
def long_episode(library: Library) -> str:
    with refused("buffer_size"):
        learner(library, Walk(length=25), buffer_size=20).learn(25).replay_buffer.sample(8)
    return "refused, naming buffer_size"


@scenario(
    "sb3-1940",
    title="load() of a HER model without an env",
    upstream="It asks for an env, even for inference",
    ours="Loads and predicts",
    symptom="You must pass an environment",
    report="sb3#1940",
)
def load_without_env(library: Library) -> str:
    model, file = learner(library, Walk(), library.SAC), io.BytesIO()
    model.save(file)
    file.seek(0)
    observation = Walk().reset(seed=0)[0]
    before, after = (m.predict(observation, deterministic=True)[0] for m in (model, library.SAC.load(file)))
    return judge((before == after).all(), f"the action {after} for {before}")
