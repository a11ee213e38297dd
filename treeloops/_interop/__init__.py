"""Running other libraries' solvers on the loop of treeloops."""
