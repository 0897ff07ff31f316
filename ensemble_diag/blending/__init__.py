"""Choose and fit a blend of a store's models.

- `selection` has the public calls, `select` and `frontier`, and `problem` validates their options.
- `stack` describes the method and runs it, inside cross-validation.
- `candidates` defines the blends that a stack mixes, which `greedy` and `regression` fit.
- `held_out` predicts and scores each example with the blend that was fitted without it.
- `cascades` does the same for the cascades of a frontier.
"""
