"""Reaches into a running job: commands, terminals, piped input and ports."""
