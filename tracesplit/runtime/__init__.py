"""Runs generated passes on a call's tensors: forward, and then backward under autograd or by hand.

The runtime does no planning of its own. A backward that was not planned comes from a `Resumer`. A
running pass owns its tensors, so that each is freed where the plan frees it.
"""
