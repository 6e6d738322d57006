"""The queue, batches and placement: no HTTP and no gRPC types."""
