"""The devices that kernels are made for."""
