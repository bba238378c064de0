"""The planner, which does no I/O and reads no clock. Start reading at `planner.plan`.

A "shell" is the code that runs it: `kube` on Kubernetes, and `local` on one machine. A pool's
"peer" is the other pool. Its "target" revision is the one that the spec asks for, and its "stable"
revision is the last one that rolled out. Any other revision is "abandoned".
"""
