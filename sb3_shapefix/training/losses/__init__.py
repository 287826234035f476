"""Each algorithm's loss and its gradient."""
