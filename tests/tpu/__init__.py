"""Compile our own graphs with the real TPU compiler, which needs no TPU. Run by `make test-tpu`."""
