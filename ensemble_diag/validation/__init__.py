"""Check what accompanies the scores: labels, ids, classes, axes, meta and size limits."""
