"""What the analyses share: their checked arguments, metrics, fits, folds and inference."""
