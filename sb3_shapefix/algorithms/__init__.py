"""The mixin that adapts an upstream algorithm, and the public classes made from it."""
