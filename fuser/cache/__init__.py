"""What is kept so that it needn't be made again: kernel variants, binaries and tuning results."""
