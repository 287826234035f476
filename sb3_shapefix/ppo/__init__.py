"""One rollout loop, one objective and one update loop, for PPO and RecurrentPPO alike."""
