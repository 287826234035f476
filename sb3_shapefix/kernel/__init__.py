"""Forward and backward passes in closed form, on the memory of torch parameters."""
