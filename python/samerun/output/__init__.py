"""Hands the steps that have ended to the launcher, or to a log in this process."""
