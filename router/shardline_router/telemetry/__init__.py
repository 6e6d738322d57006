"""What the router measures, and what it says of each request: no HTTP and no gRPC types."""
