"""Start a user's program with a tool inside it, keep it from changing the user's files, and stop it again.

`command` reads what the user typed, and `program` runs it. `boot` and `child` then load the tool into each of its
Python processes, which report back through a `mailbox`. `protection` sends a run's writes to an `overlay`, by way of
`redirection`, and `landlock` refuses those that get past that. All temporary data is in a `scratch` folder.
"""
