"""`rewrite_loops`, which runs the `lax` loops of any function on the loop of treeloops."""
