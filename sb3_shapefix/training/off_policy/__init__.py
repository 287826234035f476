"""One rollout loop and one update loop for the off-policy algorithms."""
