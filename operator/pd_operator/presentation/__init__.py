"""What both the dashboard and the CLI show of a cluster and of a request. It does no I/O."""
