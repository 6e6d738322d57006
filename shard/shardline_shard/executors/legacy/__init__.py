"""Inferentia and Trainium through transformers-neuronx, which brings its own Llama."""
