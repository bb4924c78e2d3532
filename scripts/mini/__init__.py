"""Training, tuning and checking of the bundled mini model."""
