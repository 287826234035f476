"""Translate torch layers into kernel layers, or say why that would not be exact."""

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch as th
from gymnasium import spaces
from sb3_contrib.common.torch_layers import BatchRenorm1d
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_shapefix.kernel import features
from sb3_shapefix.kernel.dense import ACTIVATIONS, Dense, Layer, LayerNorm, Mlp, RunningNorm, Weight
from sb3_shapefix.kernel.fingerprint import Fingerprint
from sb3_shapefix.networks.extractors import FittedCombinedExtractor
from sb3_shapefix.overrides import HOOK_TABLES, global_hook_tables, uses_default_methods

KernelType = TypeVar("KernelType")

# Attributes that a supported module no longer reads once it is built
_NOT_SETTINGS = {
    "training",
    "in_features",
    "out_features",
    "inplace",
    "net_arch",
    "net_args",
    "actor_kwargs",
    "critic_kwargs",
    "activation_fn",
    "features_extractor_class",
    "features_extractor_kwargs",
    "ortho_init",
    "log_std_init",
    "optimizer_class",
    "optimizer_kwargs",
}


class Unsupported(Exception):
    """The kernel does not reproduce a part of the model. The text names that part."""


class Translator:
    """Translates one policy part by part. Its ``fingerprint`` watches each part that it has looked at."""

    #: Whether the kernel will take no backward pass, so that layers may be taken in their evaluation mode
    only_acts = False

    def __init__(self, policy: nn.Module) -> None:
        self.policy, self.fingerprint = policy, Fingerprint()
        #: Those that have been translated so far
        self.weights: list[Weight] = []
        self._names = {id(module): name or "the policy" for name, module in policy.named_modules()}

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise Unsupported(reason)

    def require_empty(self, hooks: dict, reason: str) -> None:
        self.fingerprint.watch_size(hooks)
        self.require(not hooks, reason)

    def name(self, part: object) -> str:
        return self._names.get(id(part), type(part).__name__)

    def require_default(self, part: object, base: type, *methods: str) -> None:
        """Require that ``part`` is a ``base`` with its own ``methods``; a module also needs ``forward`` and no hook."""
        name = self.name(part)
        self.require(isinstance(part, base), f"the {type(part).__name__} at {name}")
        self._watch_settings(part)
        if isinstance(part, nn.Module):
            methods = ("__call__", "forward", *methods)
            for table, global_hooks in zip(HOOK_TABLES, global_hook_tables(), strict=True):
                kind = table.replace("_", " ").strip().removesuffix("s")
                self.require_empty(getattr(part, table), f"a {kind} on {name}")
                self.require_empty(global_hooks, f"a global {kind}")
            for child in part._modules:
                self.fingerprint.watch_item(part._modules, child)
            if isinstance(part, nn.Sequential | nn.ModuleDict):
                self.fingerprint.watch_size(part._modules)
        for method in methods:
            self.fingerprint.watch_method(type(part), method)
            self.require(uses_default_methods(part, base, method), f"a custom {method} on {name}")

    def _watch_settings(self, part: object) -> None:
        attributes = vars(part)
        self.fingerprint.watch_size(attributes)
        for key, value in attributes.items():
            # Tensors and distributions are the results of a step, and not settings.
            is_result = value is None or isinstance(value, th.Tensor | th.distributions.Distribution)
            if not (key.startswith(("_", "distribution")) or key in _NOT_SETTINGS or is_result):
                self.fingerprint.watch_item(attributes, key)

    def weight(self, module: nn.Module, name: str) -> Weight:
        parameter, path = module._parameters.get(name), f"{self.name(module)}.{name}"
        if type(parameter) is not nn.Parameter:
            raise Unsupported(f"{path}, which is not a plain parameter")
        self.require(parameter.layout == th.strided, f"the layout of {path}")
        self.fingerprint.watch_memory(module._parameters, name)
        self.require(parameter.is_cpu, f"the device {parameter.device}")
        self.require(parameter.dtype == th.float32, f"the dtype {parameter.dtype} of {path}")
        self.require(parameter.is_contiguous(), f"the layout of {path}")
        self.weights.append(Weight(parameter, path))
        return self.weights[-1]

    def _bias(self, module: nn.Module) -> Weight | None:
        if module.bias is not None:
            return self.weight(module, "bias")
        self.fingerprint.watch_item(module._parameters, "bias")
        return None

    def _modules(self, *parts: nn.Module) -> Iterator[nn.Module]:
        for part in parts:
            if isinstance(part, nn.Sequential):
                self.require_default(part, nn.Sequential)
                yield from self._modules(*part)
            else:
                yield part

    def mlp(self, *parts: nn.Module) -> Mlp:
        """The layers of ``parts``, one after the other."""
        layers: list[Layer] = []
        kinds = [*ACTIVATIONS, nn.LayerNorm, *([BatchRenorm1d] if self.only_acts else [])]
        for module in self._modules(*parts):
            kind = next((kind for kind in kinds if isinstance(module, kind)), nn.Linear)
            self.require_default(module, kind)
            previous = layers[-1] if layers else None
            if kind is nn.Linear:
                layers.append(Dense(self.weight(module, "weight"), self._bias(module)))
            elif isinstance(module, nn.LayerNorm):
                names = ("weight", "bias") if module.elementwise_affine else ()
                layers.append(LayerNorm(module.eps, *(self.weight(module, name) for name in names)))
            elif isinstance(module, BatchRenorm1d):
                weights = [self.weight(module, name) for name in ("scale", "bias")]
                for name in "ra_mean", "ra_var":
                    self.fingerprint.watch_memory(module._buffers, name)
                layers.append(RunningNorm(module, *weights[: 2 * module.affine]))
            else:
                # An activation may overwrite its input, which nothing else must need then.
                overwritable = isinstance(previous, LayerNorm) or (isinstance(previous, Dense) and not previous.relu)
                self.require(overwritable, f"the activation {self.name(module)}, which follows no linear layer")
                if kind is nn.ReLU and isinstance(previous, Dense):
                    previous.relu = True
                else:
                    layers.append(ACTIVATIONS[kind](module))
        return Mlp(layers)

    def features(self, network: BaseModel, extractor: nn.Module) -> features.Features:
        """What ``network.extract_features`` computes with ``extractor``."""
        space, keys = network.observation_space, None
        if isinstance(extractor, CombinedExtractor):
            self.require_default(extractor, CombinedExtractor)
            self.require_default(extractor.extractors, nn.ModuleDict)
            keys, layers = list(extractor.extractors), list(extractor.extractors.values())
        elif isinstance(extractor, FittedCombinedExtractor):
            self.require_default(extractor, FittedCombinedExtractor)
            self.require_default(extractor.extractors, nn.ModuleList)
            keys, layers = list(extractor.keys), list(extractor.extractors)
        else:
            self.require_default(extractor, FlattenExtractor)
            layers = [extractor.get_submodule("flatten")]
        for layer in layers:
            self.require_default(layer, nn.Flatten)
            self.require((layer.start_dim, layer.end_dim) == (1, -1), f"the axes of {self.name(layer)}")
        if isinstance(space, spaces.Dict) and keys is not None:
            return features.combine(space, keys, network.normalize_images)
        self.require(keys is None and not isinstance(space, spaces.Dict), f"{self.name(extractor)} on {space}")
        return features.flatten(space, network.normalize_images)


class KernelCache(Generic[KernelType]):
    """
    Holds a kernel, or the ``reason`` why there is none, for as long as all that it was built from stays the same.

    A kernel's arrays are views of the parameters, so get it again after any code of the user's has run.
    """

    reason: str | None = None
    _entry: tuple[nn.Module, Fingerprint, KernelType | None] | None = None

    def get(self, policy: nn.Module, build: Callable[[Translator], KernelType]) -> KernelType | None:
        entry = self._entry  # Read once and written once, so that threads need no lock.
        if entry is None or entry[0] is not policy or not entry[1].holds():
            translator = Translator(policy)
            try:
                kernel, self.reason = build(translator), None
            except Unsupported as unsupported:
                kernel, self.reason = None, str(unsupported)
            self._entry = entry = policy, translator.fingerprint, kernel
        return entry[2]

    @property
    def last(self) -> KernelType | None:
        """What :meth:`get` last returned. It may be out of date, so compute nothing with it."""
        return self._entry[2] if self._entry else None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied or pickled model gets an empty cache: the views would point at the old weights."""
        return KernelCache, ()
