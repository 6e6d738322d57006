"""Find a checkpoint's files and read them, or refuse with the cause."""
