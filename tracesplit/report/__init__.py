"""Explanations of a plan: as data, as text and as a page."""
