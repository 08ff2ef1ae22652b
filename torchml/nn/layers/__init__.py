"""The metric layers."""
