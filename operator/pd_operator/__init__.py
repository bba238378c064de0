"""The operator: turns a PDCluster into pods, or into local processes."""
