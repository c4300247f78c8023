"""The GPU kernels as they last passed the tests on a card, which is what automatic dispatch runs.

Their successors, in `backends/triton` and `backends/sm90`, run only when forced. Do not edit these: a test holds their
compiled code to what was proved. Once the successors pass on a card, revert the commit that added this package.
"""
