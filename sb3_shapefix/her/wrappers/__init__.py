"""Undoing what wrappers do to goals, so that `compute_reward` gets them as its env made them."""
