"""
Tune PPO with Optuna, from several worker processes that share one storage.

The storage is a temporary file unless STORAGE names a file or a database. To spread the study over machines, run
this script on each of them with the same value, such as STORAGE=postgresql://user@host/optuna.
"""

import multiprocessing
import os
import tempfile

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

from sb3_shapefix import PPO, evaluate_policy, make_vec_env

WORKERS, TRIALS_PER_WORKER = 2, 2


def open_study(storage):
    """Every worker opens the study for itself. The sampler has no seed, or all workers would try the same values."""
    return optuna.create_study(
        study_name="ppo-cartpole",
        storage=storage if "://" in storage else JournalStorage(JournalFileBackend(storage)),
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(),
        load_if_exists=True,
    )


def objective(trial):
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8),
        learning_rate=trial.suggest_float("learning_rate", 3e-4, 3e-3, log=True),
        gae_lambda=trial.suggest_float("gae_lambda", 0.8, 0.98),
        n_steps=64,
        seed=trial.number,
    )
    trial.set_user_attr("process", os.getpid())
    eval_env = make_vec_env("CartPole-v1", n_envs=4, seed=1000)
    for _ in range(2):
        model.learn(2048, reset_num_timesteps=False)
        mean_return, _ = evaluate_policy(model, eval_env, n_eval_episodes=4)
        trial.report(mean_return, model.num_timesteps)
        if trial.should_prune():
            raise optuna.TrialPruned
    return mean_return


def work(storage):
    torch.set_num_threads(1)  # the workers fill the cores
    open_study(storage).optimize(objective, n_trials=TRIALS_PER_WORKER)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        storage = os.environ.get("STORAGE", os.path.join(folder, "study.log"))
        study = open_study(storage)
        context = multiprocessing.get_context("spawn")  # a forked process can hang in torch's thread pool
        workers = [context.Process(target=work, args=(storage,)) for _ in range(WORKERS)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

        processes = {trial.user_attrs.get("process") for trial in study.trials}
        print(f"{len(study.trials)} trials from {len(processes)} processes")
        print(f"The best returned {study.best_value:.0f}, with {study.best_params}")
        assert all(worker.exitcode == 0 for worker in workers) and len(processes) >= WORKERS
        assert study.best_value > 60  # random actions return about 22
