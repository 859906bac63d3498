"""From kernel IR to text."""
