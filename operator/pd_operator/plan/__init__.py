"""Pure reconciliation. Start at `planner.plan`; nothing here does I/O or reads a clock."""
