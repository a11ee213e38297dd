"""What a solver is asked to solve: the traced function, its bounds and its start."""
