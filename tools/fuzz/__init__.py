"""A seeded differential fuzzer of whole programs: fuser against eager."""
