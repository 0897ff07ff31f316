"""How `select` and `frontier` make recipes."""
