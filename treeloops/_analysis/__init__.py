"""Questions about a step or a program. Nothing in this folder changes a program."""
