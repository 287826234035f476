"""What stands around upstream's own ``train`` where the kernel does not cover a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from torch.optim import Optimizer

from sb3_shapefix.overrides import overriding
from sb3_shapefix.training.optimizers import TorchOptimizer
from sb3_shapefix.training.torch_layers import fast_layers


class _TensorDict(dict):
    """Dict observations that ``torch.cat`` joins key by key, as CrossQ needs."""

    @classmethod
    def __torch_function__(cls, function: Callable, types: object, args: Sequence, kwargs: dict | None = None) -> Any:
        if function is not th.cat:
            return NotImplemented
        batches, *rest = args
        return {key: th.cat([batch[key] for batch in batches], *rest, **(kwargs or {})) for key in batches[0]}


def _sample(own_sample: Callable, *args: Any, **kwargs: Any) -> object:
    samples = own_sample(*args, **kwargs)
    if not isinstance(samples, DictReplayBufferSamples):
        return samples
    observations, next_observations = _TensorDict(samples.observations), _TensorDict(samples.next_observations)
    return samples._replace(observations=observations, next_observations=next_observations)


def _step(own_step: Callable, optimizer: TorchOptimizer, *args: object, **kwargs: object) -> object:
    """A closure computes the gradients anew, so a step with one cannot be checked beforehand."""
    if args or kwargs:
        return own_step(*args, **kwargs)
    optimizer.step()
    return None


@contextmanager
def around_upstream_train(model: OffPolicyAlgorithm) -> Iterator[None]:
    """Send the model's optimizer steps through :class:`TorchOptimizer`, and prepare its samples for the networks."""
    with ExitStack() as stack:
        stack.enter_context(fast_layers(model.policy))
        for saved in {recursive_getattr(model, name) for name in model._get_torch_save_params()[0]}:
            if isinstance(saved, Optimizer):
                stack.enter_context(overriding(saved, "step", partial(_step, saved.step, TorchOptimizer(saved))))
        if (buffer := model.replay_buffer) is not None:
            stack.enter_context(overriding(buffer, "sample", partial(_sample, buffer.sample)))
        yield
