"""From a schedule to kernel IR."""
