"""Where the files in every released format lie."""

from pathlib import Path

import numpy as np
import pytest

SAVED = Path(__file__).parent / "saved"

needs_numpy_2 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.0.0", reason="NumPy 1 cannot open what NumPy 2 has pickled"
)
