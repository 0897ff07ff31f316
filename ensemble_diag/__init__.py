"""Diagnose classifier ensembles from their saved predictions."""
