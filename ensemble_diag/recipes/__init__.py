"""Recipes: blends that are ready to serve. Loading one and applying it to arrays needs NumPy alone.

`recipe` holds the public class, and `base` its fields. New scores become logits in `inputs`, or in `labelled`
if they carry class names and ids, and `arithmetic` turns those into probabilities. `guarantees` fits
thresholds with the formulas of `thresholds`. `files`, `display` and `classifier` save, print and wrap a
recipe.
"""

from ensemble_diag.recipes.recipe import Recipe

__all__ = ["Recipe"]
