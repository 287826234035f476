"""Names for the kinds of value that pass between the layers of this package."""

from typing import Any, TypeAlias

import numpy as np
import torch as th

#: An observation as the networks take it, or a batch of them
Observation: TypeAlias = np.ndarray | dict[str, np.ndarray]
#: The same on the policy's device
TensorObservation: TypeAlias = th.Tensor | dict[str, th.Tensor]
#: Hidden and cell states, each ``(n_layers, n_sequences, hidden_size)``
LstmState: TypeAlias = tuple[np.ndarray, np.ndarray]
#: What an env's ``step`` returns last
Info: TypeAlias = dict[str, Any]
#: Arrays by name, such as the parts of a Dict observation
Arrays: TypeAlias = dict[str, np.ndarray]
#: The numbers of one gradient step, under the names that they are logged by
Figures: TypeAlias = dict[str, float]
