"""Logs and traces, which both ends of the wire write alike."""
