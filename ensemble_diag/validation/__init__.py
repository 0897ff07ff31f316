"""Checks of what goes with the scores: labels, ids, classes, axes, meta and limits."""
