"""The read-only dashboard, which shows each cluster's status and its coordinators' metrics."""
