"""The one engine behind every analysis. It knows arrays, and nothing of names, files or xarray."""
