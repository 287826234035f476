"""One training loop for PPO and RecurrentPPO."""
