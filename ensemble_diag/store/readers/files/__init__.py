"""Finding files, opening them, and telling which part of each is what."""
