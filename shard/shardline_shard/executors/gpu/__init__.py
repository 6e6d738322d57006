"""Run a plan on NVIDIA's and Intel's GPUs."""
