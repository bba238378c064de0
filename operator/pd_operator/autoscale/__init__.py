"""The autoscaler, which does no I/O and reads no clock. Start reading at `autoscaler.Autoscaler`.

`step_model` learns how long steps take, and `demand` measures what is asked for. From those two,
`capacity` predicts how many requests would miss their target at each size. `sizing` chooses the
sizes, and `autoscaler` hands them to the planner.
"""
