"""Validating the arguments that users pass, and telling their arrays from their other leaves."""
