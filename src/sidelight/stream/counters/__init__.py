"""Finds the figures that a server states outright, by their names and by how they behave."""
