"""From torch programs to fusion IR."""
