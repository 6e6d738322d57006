"""Which accelerators a host has, and what each process is told about them. No torch is imported."""
