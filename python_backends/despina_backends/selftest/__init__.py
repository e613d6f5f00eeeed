"""The hot paths that `despina selftest` runs, and the random checkpoints that they and the tests run on."""
