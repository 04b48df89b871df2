"""What every other folder needs."""
