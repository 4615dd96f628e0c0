"""The recipes and the training loop."""
