"""Each answer in words and tables. A module's `write` makes a section from its findings."""
