"""The ops as C vector kernels for x86-64."""
