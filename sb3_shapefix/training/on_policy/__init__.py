"""One rollout loop and one update loop for the on-policy algorithms."""
