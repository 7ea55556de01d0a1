"""The values that every layer shares: geometry, frames, volumes and results."""
