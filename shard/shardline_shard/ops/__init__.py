"""The operations that layers are written in, and each device's way to compute them."""
