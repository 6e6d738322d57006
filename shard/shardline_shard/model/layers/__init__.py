"""Each kind of mixer and feed-forward: its weights, its split, its state and its forward pass."""
