"""The analyses: they check what is asked, run the engine, and label its results."""
