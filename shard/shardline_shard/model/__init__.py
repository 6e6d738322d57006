"""The one decoder, and the records of how each family differs."""
