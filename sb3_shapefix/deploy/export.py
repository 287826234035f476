"""Writing a :class:`PolicyGraph` as an ONNX or ``torch.export`` file, once it is seen to act as the agent does."""

import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, cast

import numpy as np
import torch as th

from sb3_shapefix.algorithms import files
from sb3_shapefix.deploy.graph import PolicyGraph
from sb3_shapefix.deploy.names import Tensors
from sb3_shapefix.errors import ExportError
from sb3_shapefix.type_aliases import Arrays

if TYPE_CHECKING:
    from sb3_shapefix.deploy.agent import Agent

#: A file's bytes, and a function that runs what was read back from them
Exported: TypeAlias = tuple[bytes, Callable[[Arrays], Arrays]]

_OLDEST_TORCH_FOR_ONNX = "2.6"
_CHECKED_BATCH_SIZES = (1, 3)
_CHECKED_STEPS = 8


def _tensors(arrays: Arrays) -> Tensors:
    """Sorted by name, because older versions of torch take a dict only in the order in which it was traced."""
    return {name: th.from_numpy(arrays[name]) for name in sorted(arrays)}


def _batch(rows: list[Arrays]) -> Arrays:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about their own internals, such as the operators of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _without_validation() -> Iterator[None]:
    """A distribution checks the values of its arguments, and a traced tensor has none."""
    before = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(before)


def _trace(graph: PolicyGraph) -> tuple[th.export.ExportedProgram, list[str], list[str]]:
    """Also return the names of the inputs and the outputs."""
    rng = np.random.default_rng(0)
    inputs = _tensors(_batch([graph.sample(rng)[2] | graph.initial_state() for _ in range(2)]))
    batch = th.export.Dim("batch")
    with _without_validation(), th.no_grad():
        outputs = graph(inputs)
        shapes = {name: {0: batch} for name in inputs}
        return th.export.export(graph, (inputs,), dynamic_shapes=(shapes,), strict=False), [*inputs], [*outputs]


def _to_pt2(graph: PolicyGraph) -> Exported:
    file = io.BytesIO()
    th.export.save(_trace(graph)[0], file)
    module = th.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda inputs: {name: value.numpy() for name, value in module(_tensors(inputs)).items()}


def _to_onnx(graph: PolicyGraph) -> Exported:
    import onnxruntime  # type: ignore[import-untyped,import-not-found,unused-ignore]

    traced, inputs, outputs = _trace(graph)
    program = th.onnx.export(traced, input_names=inputs, output_names=outputs, dynamo=True, verbose=False)
    assert program is not None
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda arrays: dict(zip(outputs, session.run(outputs, arrays), strict=True))


def _differences(graph: PolicyGraph, run: Callable[[Arrays], Arrays], new_agent: Callable[[], "Agent"]) -> list[str]:
    """Play random episodes with the file and with agents, and describe each step at which their actions differ."""
    rng, found = np.random.default_rng(1), []
    for size in _CHECKED_BATCH_SIZES:
        agents, state = [new_agent() for _ in range(size)], _batch([graph.initial_state()] * size)
        for agent in agents:
            agent.reset()
        for _ in range(_CHECKED_STEPS):
            examples = [graph.sample(rng) for _ in agents]
            outputs = run(_batch([inputs for _, _, inputs in examples]) | state)
            state = {name: outputs[f"next_{name}"] for name in state}
            for row, (agent, (observation, masks, _)) in enumerate(zip(agents, examples, strict=True)):
                action = {name: batch[row] for name, batch in outputs.items()}
                if difference := graph.actions.difference(action, agent.act(observation, masks)):
                    found.append(difference)
    return found


def missing_for_onnx() -> list[str]:
    """The parts of the ``export`` extra that are not installed."""
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if importlib.util.find_spec(name) is None]
    if th.__version__ < _OLDEST_TORCH_FOR_ONNX:  # torch compares these as versions
        missing.append(f"torch {_OLDEST_TORCH_FOR_ONNX} or later (this is {th.__version__})")
    return missing


def export(graph: PolicyGraph, new_agent: Callable[[], "Agent"], path: str | os.PathLike) -> None:
    """:param new_agent: Makes an agent with an episode of its own, to compare the file with"""
    suffix = Path(path).suffix
    if suffix not in (".onnx", ".pt2"):
        raise ExportError(f"export() got the path {str(path)!r}, but its suffix chooses the format. Use .onnx or .pt2.")
    if suffix == ".onnx" and (missing := missing_for_onnx()):
        raise ExportError(f"Export to ONNX needs {', '.join(missing)}. Run: pip install 'sb3-shapefix[export]'")
    try:
        with _quietly():
            content, run = (_to_onnx if suffix == ".onnx" else _to_pt2)(graph)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ExportError(
            f"The policy cannot be exported as {suffix} ({type(error).__name__}: {cause}). A custom policy or "
            "extractor must use torch operations only, and must not branch on the values or the batch size of a tensor."
        ) from error
    # Rounding can decide a near tie between two choices either way, so one step may differ.
    if len(differences := _differences(graph, run, new_agent)) > 1:
        raise ExportError(
            f"The exported graph differs from the agent in {len(differences)} random steps, so {path} was not written: "
            f"{differences[0]}. The graph leaves out an overridden predict(), and any state that a custom policy keeps."
        )
    with files.replacing(Path(path), suffix.lstrip(".")) as file:
        cast(BinaryIO, file).write(content)
