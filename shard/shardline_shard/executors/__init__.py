"""Run a step plan on hardware."""
