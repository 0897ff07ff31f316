"""Results as tables: on a screen, in a paper and in a spreadsheet."""
