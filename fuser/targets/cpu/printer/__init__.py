"""From kernel IR to LLVM IR."""
