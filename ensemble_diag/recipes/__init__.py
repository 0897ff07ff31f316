"""A blend that is ready to serve. Loading one and applying it to arrays needs NumPy alone."""

from ensemble_diag.recipes.recipe import Recipe

__all__ = ["Recipe"]
