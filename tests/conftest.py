import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# The networks here are tiny, and pytest-xdist already fills the cores.
torch.set_num_threads(1)
