"""Reads each part of a step: passes, gradients, updates, and what no optimizer writes."""
