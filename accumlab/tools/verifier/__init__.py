"""Run two versions of a training, and compare what they did.

Data moves through the parts in this order. `commands` or `functions` starts each run that `experiment` asks for.
`determinism` gives the runs the same samples and random numbers, and `record` writes their steps down as the plain
data of `runs`. `judge` compares the two, and `report` puts that in words.
"""
