"""Heads on features: closed-form fits, the refit after tuning, and second stages."""
