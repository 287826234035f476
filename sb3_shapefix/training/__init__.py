"""The training loops, their losses and their optimizer step."""
