"""From PTX text to a program that the simulator can run."""
