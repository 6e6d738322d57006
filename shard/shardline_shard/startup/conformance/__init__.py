"""What `shardline verify` asks of a device: far more than there is time for before ready."""
