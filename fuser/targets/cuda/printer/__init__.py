"""From kernel IR to CUDA C++."""
