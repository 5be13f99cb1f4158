"""Link training and neighbour discovery before a job, and what the manager makes of them.

`sequence` is the way in. `training` runs the ports over the cables as they really are. `surveyor` is the
manager's side: it sees only the ports' reports, the plan and the compatibility matrix, and fills in a
`Survey`.
"""
