"""The numbers behind each answer of the report. Nothing here is public."""
