"""Describe the HTTP API to programs and to people."""
