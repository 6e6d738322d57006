"""The shardline command: settings, process layout and supervision."""
