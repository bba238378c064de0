"""The planner's shell on Kubernetes: `build` says what objects look like, the rest reads and acts."""
