"""Errors, element types, array views and files."""
