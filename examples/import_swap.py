"""An ordinary Stable-Baselines3 script. Only its imports have changed."""

import tempfile

# Was: from sb3_contrib import RecurrentPPO, and the other two from stable_baselines3.common
from sb3_shapefix import RecurrentPPO, evaluate_policy, make_vec_env

env = make_vec_env("CartPole-v1", n_envs=4, seed=0)
model = RecurrentPPO("MlpLstmPolicy", env, learning_rate=1e-3, policy_kwargs={"lstm_hidden_size": 32}, seed=0)
model.learn(10_000)

with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/cartpole")
    model = RecurrentPPO.load(f"{folder}/cartpole")  # upstream's RecurrentPPO can load this file too

mean_reward, _ = evaluate_policy(model, env, n_eval_episodes=12)
print(f"Mean reward: {mean_reward:.0f}. Random actions get about 22.")
assert mean_reward > 50
