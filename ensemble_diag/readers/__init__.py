"""Read users' files and objects into `Predictions`.

`files`, `objects` and `estimators` are the entry points. `formats` opens a file as a table or as named
arrays. A table goes to `roles`, which uses `score_columns` and `long_tables`, and named arrays go to
`containers`. `companions` reads separate files of labels, ids and classes, and `merging` joins them to the
scores.
"""
