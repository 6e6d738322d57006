"""Adapters that a request may choose."""
