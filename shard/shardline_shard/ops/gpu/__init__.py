"""NVIDIA's and Intel's GPUs."""
