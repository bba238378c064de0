"""The planner's shell for one machine: a process stands in for each pod."""
