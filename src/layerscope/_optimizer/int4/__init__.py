"""Chooses the layers whose weights get 4 bits."""
