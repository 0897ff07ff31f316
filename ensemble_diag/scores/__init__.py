"""Convert a model's scores to logits with NumPy alone. Stores and recipes both use this package."""
