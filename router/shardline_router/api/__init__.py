"""One file for each HTTP dialect. A dialect only translates."""
