"""Space trees, value checks and codecs. NumPy and Gymnasium only."""
