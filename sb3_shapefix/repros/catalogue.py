"""All scenarios, in the order in which they are shown."""

import importlib
import pkgutil

from sb3_shapefix import repros
from sb3_shapefix.repros.scenario import SCENARIOS

__all__ = ["SCENARIOS"]

for _module in "founding", *(module.name for module in pkgutil.iter_modules(repros.__path__)):
    importlib.import_module(f"sb3_shapefix.repros.{_module}")
