"""The ops with fixed shapes, to be traced into graphs."""
