"""From a request's text or messages to token ids within the limits."""
