"""What every kind of model shares: the engine contract, fair scheduling, checkpoints, options and the disk cache."""
