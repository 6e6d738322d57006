"""As much of torch-xla as a Neuron graph calls. The tracer of the stand-in records it."""
