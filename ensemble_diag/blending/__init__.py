"""Choose and fit a blend of a store's models.

- `selection` has the public calls, `select` and `frontier`, and `problem` validates their options.
- `stack` describes the method and runs it, inside cross-validation. Start there.
- `features` reads the models' probabilities once, for all the fits.
- `members` decides which models a blend may use, with the searches of `greedy`.
- `leaks` names the models that seem to have seen the labels.
- `candidates` defines the blends that a stack mixes, and `regression` fits them.
- `offsets` adds class offsets to a fitted blend, and `notes` says what was chosen and why.
- `held_out` predicts and scores each example with the blend that was fitted without it.
- `cascades` does the same for the cascades of a frontier.
"""
