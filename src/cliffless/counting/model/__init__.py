"""Counting a jaxpr: the program as it was written."""
