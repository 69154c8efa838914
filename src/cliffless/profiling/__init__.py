"""Measuring where a compiled program spends its time."""
