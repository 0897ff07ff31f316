"""The numbers behind each answer. A module's `find` gives them, or what the store lacks for them."""
