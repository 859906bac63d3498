"""From torch.fx graphs to programs in the fusion IR."""
