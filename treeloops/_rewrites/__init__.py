"""General passes on a program, which several stages use."""
