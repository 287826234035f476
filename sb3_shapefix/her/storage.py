"""The tables of a hindsight buffer, and the writing of steps into them."""

import warnings
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer as UpstreamBuffer

from sb3_shapefix.errors import HindsightError, ShapefixWarning
from sb3_shapefix.her.episode_index import EpisodeIndex
from sb3_shapefix.type_aliases import Arrays, Info

_SCALARS = (int, float, np.generic)


def infos_at(table: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """None stands for an info that was not kept."""
    infos, kept = np.empty(slots.shape, object), slots < table.size
    infos[kept] = table.take(slots[kept])
    return infos


class EpisodeStorage(UpstreamBuffer):
    """Stores whole episodes, and finds the ends that ``done`` does not mark. It knows nothing of goals."""

    #: For each last step, and each step of the first env, whether its info reported a success
    successes: np.ndarray

    def reset(self) -> None:
        super().reset()
        shape = self.buffer_size, self.n_envs
        self.successes, self.infos = np.zeros(shape, bool), np.empty((0, self.n_envs), object)
        starts, lengths = np.zeros((2, *shape), np.int64)
        self._use_index(EpisodeIndex(starts, lengths, np.zeros(self.n_envs, np.int64)))

    def _use_index(self, index: EpisodeIndex) -> None:
        self.index, self._n_lone_steps = index, 0
        self.ep_start, self.ep_length, self._current_ep_start = index.starts, index.lengths, index.open_starts
        parts = self.observation_space.spaces.items()
        self._discrete_keys = [key for key, space in parts if isinstance(space, spaces.Discrete)]

    def _rebuild_index(self) -> None:
        """Index the episodes by their stored ends."""
        self.dones[: self.size()] = np.maximum(self.dones[: self.size()], self.timeouts[: self.size()])
        if self.full:  # an episode that fills the ring must end, to leave room
            self.timeouts[self.pos - 1, endless := ~self.dones.any(axis=0)] = 1
            self.dones[self.pos - 1, endless] = 1
        self._use_index(EpisodeIndex.of(self.dones, self.pos, self.size()))

    def _keep_infos(self, row: int, infos: Sequence[Info]) -> None:
        """The table grows as it is filled, as even an empty array of objects takes time and memory."""
        if row >= len(self.infos):
            grown = np.empty((min(2 * row + 1, self.buffer_size), self.n_envs), object)
            grown[: len(self.infos)] = self.infos
            self.infos = grown
        self.infos[row] = infos

    def _write(
        self, obs: Arrays, next_obs: Arrays, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Info]
    ) -> list[int]:
        """Store one step of every env, and return the envs whose episode it ends."""
        row, after = self.pos, (self.pos + 1) % self.buffer_size
        if after in self._current_ep_start.tolist():
            self._refuse_overflow(obs, after)
        next_tables, continued = self.next_observations, True
        for key, table in self.observations.items():
            stored, next_table = table[row], next_tables[key]
            is_column = key in self._discrete_keys  # a Discrete comes as one number for each env
            stored[...] = obs[key].reshape(-1, 1) if is_column else obs[key]
            # As bytes, with one copy: that is fast, and a NaN equals itself there.
            continued = continued and next_table[row - 1].tobytes().startswith(stored)
            next_table[row] = next_obs[key].reshape(-1, 1) if is_column else next_obs[key]
        if not continued:
            self._truncate_where_reset({key: table[row] for key, table in self.observations.items()})
        self.actions[row] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[row], self.dones[row], self.ep_start[row] = reward, done, self._current_ep_start
        if self.full:
            self.timeouts[row] = self.ep_length[row] = self.successes[row] = 0
        if self.copy_info_dict:
            self._keep_infos(row, infos)
        self.pos, self.full = after, self.full or after == 0
        ended = self.dones[row].nonzero()[0].tolist()
        for env in 0, *ended:  # one env is enough to show whether episodes go on after a success
            flag = infos[env].get("is_success", infos[env].get("success"))
            if flag is not None and (flag if isinstance(flag, _SCALARS) else np.all(flag)):
                self.successes[row, env] = True
        for env in ended:
            self._finish_episode(row, env, infos[env])
        return ended

    def _finish_episode(self, row: int, env: int, info: Info) -> None:
        if self.handle_timeout_termination and info.get("TimeLimit.truncated"):
            self.timeouts[row, env] = True
        # When a callback stops `learn`, upstream drops that step and resumes from the observation before it. If the
        # step ended an episode, only the length that Monitor gives for the next one shows it.
        monitored = info.get("episode")
        length = monitored.get("l") if isinstance(monitored, dict) else None
        if isinstance(length, int | np.integer) and 0 < length < self.index.open_length(env, self.pos):
            self._replace_seam((self.pos - int(length)) % self.buffer_size, env)
        self.index.close(env, self.pos)

    def _replace_seam(self, row: int, env: int) -> None:
        """This row leads from one episode into another. The ring can have no holes, so it repeats the row before."""
        for table in [*self.observations.values(), *self.next_observations.values(), self.actions, self.rewards]:
            table[row, env] = table[row - 1, env]
        if row < len(self.infos):
            self.infos[row, env] = self.infos[row - 1, env]
        self._truncate_episode(env, (row + 1) % self.buffer_size)

    def _refuse_overflow(self, obs: Arrays, after: int) -> None:
        """Raise, before anything is written, unless the episode that would fill the ring has just been reset."""
        self._truncate_where_reset(
            {
                key: np.asarray(obs[key], table.dtype).reshape(table.shape[1:])
                for key, table in self.observations.items()
            }
        )
        if after in self._current_ep_start:
            raise HindsightError(
                f"An episode has reached {self.buffer_size} steps, which is all that buffer_size="
                f"{self.buffer_size * self.n_envs} holds for each of {self.n_envs} env(s), and hindsight needs whole "
                "episodes. Raise buffer_size, or shorten episodes with gymnasium.wrappers.TimeLimit."
            )

    def _truncate_episode(self, env: int, stop: int) -> None:
        """End the open episode of ``env`` before row ``stop`` as a time limit would, so that it is bootstrapped."""
        self.dones[stop - 1, env] = self.timeouts[stop - 1, env] = True
        self.index.close(env, stop)

    def _truncate_where_reset(self, obs: Arrays) -> None:
        """An observation that is not the last step's outcome means that the env was reset, as a new ``learn`` does."""
        envs, reset = self.index.open_envs(self.pos), set()
        for key, table in self.next_observations.items() if len(envs) else ():
            new, last = obs[key].take(envs, 0), table[self.pos - 1].take(envs, 0)
            if new.tobytes() != last.tobytes():
                rows = zip(envs.tolist(), new, last, strict=True)
                reset |= {env for env, one, other in rows if one.tobytes() != other.tobytes()}
        for env in reset:
            is_lone = self.index.open_length(env, self.pos) == 1
            self._truncate_episode(env, self.pos)
            self._n_lone_steps += is_lone
            if is_lone and self._n_lone_steps == 100:
                warnings.warn(
                    "add() was given 100 steps that the next one does not continue, and each became an episode of its "
                    "own, with no later goals to relabel with. Pass each step's next_obs, unchanged, as the next obs.",
                    ShapefixWarning,
                    stacklevel=4,
                )

    def end_episodes(self) -> bool:
        """Truncate all open episodes, because the envs are about to be reset. Return whether there were any."""
        open_envs = self.index.open_envs(self.pos).tolist()
        for env in open_envs:
            self._truncate_episode(env, self.pos)
        return bool(open_envs)

    def truncate_last_trajectory(self) -> None:
        """End the open episodes as a time limit would, with a warning if there are any."""
        if self.end_episodes():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. If the env is still in the episode "
                "that it was in when the buffer was saved, load it with truncate_last_traj=False.",
                ShapefixWarning,
                stacklevel=2,
            )
