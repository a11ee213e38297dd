"""The passes that run just before a program becomes `lax` loops."""
