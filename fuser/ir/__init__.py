"""The fusion IR: index expressions, the tensor graph, and the values of one kernel."""
