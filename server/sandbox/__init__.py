"""Running users' SQL where it can do no harm."""
