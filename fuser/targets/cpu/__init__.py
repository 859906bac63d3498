"""CPUs: LLVM IR with explicit vectors, run on torch's OpenMP threads."""
