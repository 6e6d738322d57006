"""A rank's place in its group, and how far it has come."""

from dataclasses import dataclass

PULSE_S = 0.5  # how often a rank says that it is alive


@dataclass
class Place:
    rank: int
    # Counts each time that the rank reaches the others, and each time that it goes on. All ranks
    # pass the same points, so one that sticks is left behind.
    progress: int = 0
