"""From predictions as the readers give them, to models that a backend has published."""
