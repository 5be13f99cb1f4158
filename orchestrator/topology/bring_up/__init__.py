"""Link training and neighbour discovery before a job, and what the manager makes of them."""
