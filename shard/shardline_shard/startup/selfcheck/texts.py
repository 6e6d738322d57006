"""What the probes say."""

# Each with the most tokens to take from it. Uneven lengths put them in uneven places of a batch.
TEXTS = (
    ("Marta left the key under the blue pot, so when her brother came home he looked under", 19),
    ('def area(width, height):\n    """The area of a rectangle."""\n    return', 14),
    ("Three things to bring on a long walk:", 7),
)
# Ordinary prose that cannot be guessed, and is long enough for three of the largest blocks.
SENTENCES = (
    "On Tuesday the ferry brought eleven crates of pears, a green piano and two sleepy goats.",
    "The harbour master wrote them in her book and sent a boy named Ivo to find the baker.",
    "Rain had closed the upper road, so the piano spent the night in a shed behind the school.",
    "Nobody claimed the goats until a dentist from the north shore rang at half past six.",
    "He offered nine jars of honey for their keep, and a map of the old copper mine.",
    "By Friday the pears had gone soft, and the cook turned them into forty small pies.",
    "The mayor ate three, lost her glasses in the garden and cancelled the evening concert.",
    "A tuner arrived on Sunday with a yellow bag, a bad cold and no idea where to sleep.",
    "The lighthouse keeper lent him a hammock in return for help with a broken clock.",
    "When the wind dropped, the whole village carried the piano up the hill on two ladders.",
    "It has stood in the library ever since, between the sea charts and a stuffed heron.",
    "Children still say that its lowest key smells faintly of fruit in wet weather.",
)
