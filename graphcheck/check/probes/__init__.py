"""Derives inputs from the first sample, on which a conversion bug shows that the sample hides.

The `quick` probes run by default: other sizes and other values, such as any user might give. The `thorough`
ones, of `--probe`, aim at each op's special cases.
"""
