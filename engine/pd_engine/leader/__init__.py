"""Decides what one worker runs in each step, and who holds each block."""
