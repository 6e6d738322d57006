"""Callers of a server's HTTP routes: one at a URL, or one that they start for themselves."""
