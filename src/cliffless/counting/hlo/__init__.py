"""Counting an HLO module."""
