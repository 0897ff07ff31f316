"""Reading users' files and objects. Libraries parse them; this package decides what each part is."""
