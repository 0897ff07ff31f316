"""One HTML page from analyses and plots: `findings` has its numbers, `wording` its sentences."""
