"""What `explain` shows, and reproducers: views of a compiled program, for people."""
