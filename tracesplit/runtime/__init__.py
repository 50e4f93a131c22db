"""Finished passes and a call's objects -> its results, and a backward under autograd or by hand.

It plans nothing itself: a backward that was not planned comes from the `Resumer` that it is given.
A run owns its tensors, so that each is freed where the plan frees it.
"""
