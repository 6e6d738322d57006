"""The processes that split one model: how they meet, step together and fail together."""
