"""Norms: how to read each spelling of one, and the forms in which to rebuild it."""
