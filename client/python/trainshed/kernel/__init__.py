"""A Jupyter kernel that outlives its crashes.

    front end --ZeroMQ-- proxy --a channel through the server-- agent --ZeroMQ-- ipykernel

`proxy` is the process that Jupyter starts. `job` is what runs under the budget, where an attempt
is one life of the kernel, or several if a spare takes over. They share `link`, `messages` and
`transfer`.
"""
