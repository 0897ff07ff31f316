"""The engine that scores many ensembles at once. It works on arrays, and knows no names, files or xarray.

Start with `running.sweep`, which runs one of the `jobs` on a list of `Predictors`. The section "The engine"
of CONTRIBUTING.md describes how the modules fit together.
"""
