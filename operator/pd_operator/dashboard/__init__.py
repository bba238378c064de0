"""The read-only dashboard: what the shells publish, what the coordinators report, and the page."""
