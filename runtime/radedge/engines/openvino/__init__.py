"""The CPU engine, and the rewrites that spare it arithmetic."""
