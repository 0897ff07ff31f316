"""One HTML page from analyses and plots: `findings` has its numbers, `wording` its sentences."""

SUFFIXES = (".html", ".htm")  # here, so that the command can check a path before matplotlib is imported
