"""Devices that run whole graphs of fixed shapes: TPU, Neuron, and XLA on a CPU."""
