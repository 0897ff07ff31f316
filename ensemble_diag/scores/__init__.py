"""From what a model gives to logits, with NumPy alone. The store and the recipes both read scores so."""
