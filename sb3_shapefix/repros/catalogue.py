"""All scenarios, in the order in which they are shown."""

import importlib

from sb3_shapefix.repros.scenario import SCENARIOS

__all__ = ["SCENARIOS"]

for _module in "founding", "her_goals", "her_episodes", "ppo", "training", "spaces", "mistakes":
    importlib.import_module(f"sb3_shapefix.repros.{_module}")
