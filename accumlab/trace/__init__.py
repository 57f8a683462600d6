"""Follow what a training loop does, for the checker, the verifier, the player and the graders.

`hooks` turns torch's calls into the `events` that anyone can subscribe to. The `recorder` writes those into a `log`,
with the help of `grads` and `params`, and a reader that needs more gives it `probes`. `places` finds the user's line,
and `variables` finds the tensors that the user's code holds.
"""
