"""Recipes: blends that are ready to serve. Loading one and applying it to arrays needs NumPy alone.

`recipe` defines the public class, and `base` defines its fields. `inputs` converts new scores to logits,
`labelled` does so for scores that carry class names and ids, and `arithmetic` blends the logits into
probabilities. `guarantees` fits thresholds with the formulas in `thresholds`. `files` saves and loads a
recipe, `display` prints it, and `classifier` wraps it for scikit-learn.
"""

from ensemble_diag.recipes.recipe import Recipe

__all__ = ["Recipe"]
