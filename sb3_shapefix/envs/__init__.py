"""The wrapper and the VecEnvs that check an env and encode its observations."""
