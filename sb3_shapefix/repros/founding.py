"""The reports that this package began with. The fifth, on hindsight replay, is with its kind."""

import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_shapefix.repros.scenario import Library, judge, refused, scenario
from sb3_shapefix.repros.toys import OldApi, Toy, box, small


@scenario(
    "contrib-317",
    title="RecurrentPPO with a (2, 2), (1, 4) or (3, 1) Box action and 4 envs",
    upstream="The clip fails to broadcast, or the action reaches the env flat",
    ours="Actions have the shape of the space",
    symptom="could not be broadcast",
    report="contrib#317",
    fixed_in="2.8.0",
)
def matrix_actions(library: Library) -> str:
    for shape in (2, 2), (1, 4), (3, 1):
        env = library.make_vec_env(Toy, 4, env_kwargs={"action_space": box(*shape)})
        model = small(library, "RecurrentPPO", env).learn(32)
        action, _ = model.predict(env.reset())
        judge(action.shape == (4, *shape), f"predict gave shape {action.shape} for 4 actions of shape {shape}")
    return "all three shapes reach the env and come out of predict"


@scenario(
    "sb3-1950",
    title="A drone script passes the (observation, info) pair of env.reset() to predict",
    upstream="A user error, which PPO names and RecurrentPPO does not",
    ours="The pair is unwrapped",
    symptom="You have passed a tuple",
    report="sb3#1950",
)
def reset_pair(library: Library) -> str:
    def drone() -> Toy:
        return Toy(box(1, 12), box(1, 4))

    for name in "PPO", "RecurrentPPO":
        with tempfile.TemporaryDirectory() as folder:
            callback = library.EvalCallback(drone(), eval_freq=8, n_eval_episodes=1, best_model_save_path=folder)
            small(library, name, library.make_vec_env(drone)).learn(16, callback=callback)
            model = getattr(library, name).load(f"{folder}/best_model.zip")
        env = drone()
        library.evaluate_policy(model, env, n_eval_episodes=1)
        action, _ = model.predict(env.reset(seed=0), deterministic=True)
        env.step(action)
    return f"trained, evaluated, loaded, and flew with an action of shape {action.shape}"


@scenario(
    "sbx-17",
    title="Frame-stacked (4, 1) observations with Discrete actions",
    upstream="Right. The fault was SBX's, and its 0.9.0 fixed it",
    ours="One scalar action per env",
    symptom=None,
    report="sbx#17",
)
def stacked_frames(library: Library) -> str:
    def env() -> Toy:
        return Toy(box(1), reward=lambda observation, action: [0.0, 1.0][action])

    stack = getattr(gym.wrappers, "FrameStackObservation", None) or gym.wrappers.FrameStack
    for stacked in stack(env(), 4), VecFrameStack(library.make_vec_env(env, 2), 4):
        model = small(library, "PPO", stacked).learn(16)
        shapes = {np.shape(action) for action in model.env.get_attr("actions")[0]}
        judge(shapes == {()}, f"step got actions of shape {shapes}")
    return "step got scalars, under Gymnasium's frame stack and VecFrameStack"


class PortfolioEnv(OldApi):
    def __init__(self, observe: Any) -> None:
        super().__init__(box(7, 1, 5, low=-np.inf, high=np.inf), box(8), observe=observe)


@scenario(
    "sb2-242",
    title="A trading env of shape (7, 1, 5): old reset, flat values, CnnPolicy, a short slice, NaN",
    upstream="User errors, met with errors about arguments, broadcasting and images",
    ours="The first three train; the last two are named",
    symptom="unexpected keyword argument 'seed'",
    report="sb2#242",
)
def portfolio(library: Library) -> str:
    for policy, shape in ("Mlp", (7, 1, 5)), ("Mlp", (35,)), ("Cnn", (7, 1, 5)):
        small(library, "PPO", PortfolioEnv(lambda step, shape=shape: np.ones(shape)), policy).learn(16)
    with refused("PortfolioEnv.reset()", "(7, 1, 4)", "(7, 1, 5)"):
        small(library, "PPO", PortfolioEnv(lambda step: np.ones((7, 1, 4)))).learn(16)
    with refused("PortfolioEnv.step()", "NaN"):
        small(library, "PPO", PortfolioEnv(lambda step: np.full((7, 1, 5), np.nan if step else 1))).learn(16)
    return "trains flat and with CnnPolicy; the short slice and the NaN name their source"
