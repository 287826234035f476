import torch
from hypothesis import HealthCheck, settings

# Property tests take their number of examples from the profile. `--hypothesis-profile=long` draws many new ones.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile("long", settings.get_profile("seeded"), derandomize=False, max_examples=2000, print_blob=True)
settings.load_profile("seeded")

# The networks here are tiny, and pytest-xdist already fills the cores.
torch.set_num_threads(1)
