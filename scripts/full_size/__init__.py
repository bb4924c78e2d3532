"""Runs flowgen at the real models' size, on random weights in the real repositories' layout."""
